"""Gets a group's rewards from all of a recipe's sources, and combines them."""

import collections
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollmesh.dataset import Dataset, Row
from rollmesh.errors import RewardError
from rollmesh.functions.messages import Failure, Score
from rollmesh.functions.pool import Pool, Task
from rollmesh.job import Job
from rollmesh.recipe import Recipe
from rollmesh.rewards.completion import Completion
from rollmesh.rewards.forms import check_arguments, make_requests
from rollmesh.rewards.models import ModelTask, open_reward_models
from rollmesh.rows import as_chat

_WAIT_SECONDS = 0.02
# How many consecutive rows may fail, if a batch has fewer: before any has worked, and after.
_FIRST_PATIENCE = 4
_LATER_PATIENCE = 64


@dataclass
class _Group:
    batch: int
    data: Dataset
    row: Row
    completions: Sequence[Completion]
    tasks: list[Sequence[Task | ModelTask]]  # per reward


class Scorer:
    """Answers groups in the order in which they were requested."""

    def __init__(self, job: Job, recipe: Recipe, pool: Pool) -> None:
        """`pool` has the recipe's reward functions, in order."""
        self._recipe = recipe
        self._warn = job.progress.warn
        self._pool = pool
        indices = [index for index, reward in enumerate(recipe.reward) if reward.function]
        self._signatures = dict(zip(indices, pool.signatures(), strict=True))
        self.models = open_reward_models(job, recipe)
        # An environment's reward comes last.
        extra = 1 if recipe.environment else 0
        self._labels = _label([reward.name for reward in recipe.reward] + ["environment"] * extra)
        self._weights = [reward.weight for reward in recipe.reward] + [1.0] * extra
        self._groups: collections.deque[_Group] = collections.deque()
        self._values: list[tuple[int, str, float]] = []  # with the number of their batch
        self._failed_rows = 0  # consecutive
        self._has_worked = False
        self._last_failure = ""

    def check(self, data: Dataset) -> None:
        for index, signature in self._signatures.items():
            check_arguments(self._recipe.reward[index], signature, data)

    def request(
        self, batch: int, data: Dataset, row: Row, completions: Sequence[Completion]
    ) -> None:
        group = _Group(batch, data, row, completions, [])
        for index, reward in enumerate(self._recipe.reward):
            if model := self.models.get(index):
                prompt = as_chat(row.prompt, None) if data.form(row) else row.prompt
                group.tasks.append([model.submit(prompt, completions)])
                continue
            function = list(self._signatures).index(index)
            requests = make_requests(
                function, reward, self._signatures[index], data, row, completions
            )
            tasks = [Task(request, reward.timeout) for request in requests]
            for task in tasks:
                self._pool.submit(task)
            group.tasks.append(tasks)
        self._groups.append(group)

    def receive(self) -> list[float | None] | None:
        """The oldest group's rewards, or None if they take longer than a moment."""
        deadline = time.monotonic() + _WAIT_SECONDS
        for task in (task for tasks in self._groups[0].tasks for task in tasks):
            while task.result is None:
                if time.monotonic() > deadline:
                    return None
                if isinstance(task, ModelTask):
                    task.wait(_WAIT_SECONDS)
                self._pool.pump(_WAIT_SECONDS if isinstance(task, Task) else 0)
        group = self._groups.popleft()
        by_sample = list(zip(*self._list_outcomes(group), strict=True))
        failed = sum(None in scores for scores in by_sample)
        self._values.append((group.batch, "failed_rewards", failed))
        self._failed_rows = self._failed_rows + 1 if failed == len(by_sample) else 0
        self._has_worked |= failed < len(by_sample)
        patience = _LATER_PATIENCE if self._has_worked else _FIRST_PATIENCE
        if self._failed_rows >= max(patience, self._recipe.batch.rows):
            raise RewardError(
                f"no reward for the last {self._failed_rows} rows. {self._last_failure}"
            )
        return [self._combine(group.batch, scores) for scores in by_sample]

    def require_success(self) -> None:
        """For the end of a run that was too short to use up the patience."""
        if self._last_failure and not self._has_worked:
            raise RewardError(f"no reward for any row. {self._last_failure}")

    def note(self, batch: int, name: str, value: float) -> None:
        """Adds to a metric's mean, or to its sum if its name begins with `failed`."""
        self._values.append((batch, name, value))

    def take_metrics(self, last_batch: int) -> dict[str, float]:
        """Of the batches up to that one, whose groups must all have been received."""
        columns = collections.defaultdict(list)
        for batch, name, value in self._values:
            if batch <= last_batch:
                columns[name].append(value)
        self._values = [entry for entry in self._values if entry[0] > last_batch]
        return {
            name: sum(values) if name.startswith("failed") else statistics.fmean(values)
            for name, values in sorted(columns.items())
        }

    def _list_outcomes(self, group: _Group) -> Iterator[list[Score | None]]:
        """Each source's score for each sample; None where it failed."""
        for reward, tasks in zip(self._recipe.reward, group.tasks, strict=True):
            scores: list[Score | None] = []
            for task in tasks:
                if isinstance(task.result, Failure):
                    self._note_failure(f"reward {reward.name}", group, task.result)
                    scores += [None] * (len(group.completions) // len(tasks))
                elif isinstance(task.result, list):
                    scores += task.result
            yield scores
        if environment := self._recipe.environment:
            outcomes = [completion.outcome for completion in group.completions]
            for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
                self._note_failure(f"environment {environment.function}", group, failure)
            yield [outcome if isinstance(outcome, Score) else None for outcome in outcomes]

    def _note_failure(self, source: str, group: _Group, failure: Failure) -> None:
        text = f"{source}, on {group.data.place(group.row)}, {failure.text}"
        if "string indices" in text and isinstance(group.row.prompt, str):
            text += "\nCompletions are strings where the row's prompt is one."
        if not self._last_failure:
            self._warn(f"{text}\nSamples whose reward fails are left out, and counted.")
        self._last_failure = text

    def _combine(self, batch: int, scores: Sequence[Score | None]) -> float | None:
        terms = []
        for weight, label, score in zip(self._weights, self._labels, scores, strict=True):
            if score is None:
                continue
            prefix = f"reward/{label}" if len(scores) > 1 else "reward"
            for key, extra in score.extras.items():
                self.note(batch, f"{prefix}/{key}", extra)
            if score.value is not None:
                terms.append(weight * score.value)
                if len(scores) > 1:
                    self.note(batch, prefix, score.value)
        return math.fsum(terms) if terms and None not in scores else None


def _label(sources: Sequence[str]) -> list[str]:
    names = [Path(source.rpartition(":")[2]).name.removesuffix(".py") for source in sources]
    return [
        f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)
    ]
