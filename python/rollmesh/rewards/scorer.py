"""Calls a recipe's reward functions on groups, in verl's or TRL's form, and combines them."""

import collections
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollmesh.dataset import Dataset, Row
from rollmesh.errors import InputError, RewardError
from rollmesh.recipe import Recipe, Reward
from rollmesh.rewards.messages import Failure, Request, Score, Signature
from rollmesh.rewards.pool import Pool, Task

_WAIT_SECONDS = 0.02
# How many consecutive rows may fail, if a batch has fewer: before any has worked, and after.
_FIRST_PATIENCE = 4
_LATER_PATIENCE = 64


@dataclass
class _Group:
    data: Dataset
    row: Row
    samples: int
    tasks: list[list[Task]]  # per function


class Scorer:
    """Answers groups in the order in which they were requested."""

    def __init__(self, recipe: Recipe, pool: Pool, warn: Callable[[str], None]) -> None:
        self._rewards = recipe.reward
        self._labels = _labels(recipe.reward)
        self._pool = pool
        self._signatures = pool.signatures()
        self._warn = warn
        self._batch_rows = recipe.batch.rows
        self._groups: collections.deque[_Group] = collections.deque()
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._failed_samples = 0
        self._failed_rows = 0  # consecutive
        self._has_worked = False
        self._last_failure = ""

    def check(self, data: Dataset) -> None:
        """Refuses a function that needs an argument which these rows cannot give."""
        for reward, signature in zip(self._rewards, self._signatures, strict=True):
            offered = next(_arguments(signature, data, data.rows[0], [""], [[]])) | reward.args
            for name in signature.required:
                if name not in offered:
                    raise InputError(
                        f"reward {reward.function} takes `{name}`, but with {data.name} it can "
                        f"take {', '.join(offered)}. Rename it, add the column, or set it in "
                        "`args`."
                    )
            if not signature.takes_any and (unknown := reward.args.keys() - signature.names):
                raise InputError(
                    f"reward {reward.function} takes no `{unknown.pop()}`. Remove it from `args`."
                )
            if signature.is_per_sample and "ground_truth" in signature.required:
                data.require_answers(f"reward {reward.function}")

    def request(self, data: Dataset, row: Row, texts: list[str], ids: list[list[int]]) -> None:
        group = _Group(data, row, len(texts), [])
        for index, (reward, signature) in enumerate(
            zip(self._rewards, self._signatures, strict=True)
        ):
            samples = None if signature.is_per_sample else len(texts)
            group.tasks.append([])
            for offered in _arguments(signature, data, row, texts, ids):
                taken = {
                    name: value
                    for name, value in offered.items()
                    if signature.takes_any or name in signature.names
                }
                group.tasks[-1].append(
                    Task(Request(index, taken | reward.args, samples), reward.timeout)
                )
                self._pool.submit(group.tasks[-1][-1])
        self._groups.append(group)

    def receive(self) -> list[float | None] | None:
        """The oldest group's rewards, or None if they take longer than a moment."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while any(task.result is None for tasks in self._groups[0].tasks for task in tasks):
            if time.monotonic() > deadline:
                return None
            self._pool.pump(_WAIT_SECONDS)
        group = self._groups.popleft()
        by_sample = list(
            zip(*(self._outcomes(group, index) for index in range(len(self._rewards))), strict=True)
        )
        failed = sum(None in scores for scores in by_sample)
        self._failed_samples += failed
        self._failed_rows = self._failed_rows + 1 if failed == group.samples else 0
        self._has_worked |= failed < group.samples
        patience = _LATER_PATIENCE if self._has_worked else _FIRST_PATIENCE
        if self._failed_rows >= max(patience, self._batch_rows):
            raise RewardError(
                f"no reward for the last {self._failed_rows} rows. {self._last_failure}"
            )
        return [self._combine(scores) for scores in by_sample]

    def require_success(self) -> None:
        """For the end of a run that was too short to use up the patience."""
        if self._last_failure and not self._has_worked:
            raise RewardError(f"no reward for any row. {self._last_failure}")

    def take_metrics(self) -> dict[str, float]:
        """Of the groups received since the last call."""
        metrics = {name: statistics.fmean(values) for name, values in sorted(self._values.items())}
        metrics["failed_rewards"] = self._failed_samples
        self._values.clear()
        self._failed_samples = 0
        return metrics

    def _outcomes(self, group: _Group, function: int) -> Iterator[Score | None]:
        """One function's score for each sample; None where it failed."""
        for task in group.tasks[function]:
            if not isinstance(task.result, Failure):
                yield from task.result or ()
                continue
            name = self._rewards[function].function
            text = f"reward {name}, on {group.data.place(group.row)}, {task.result.text}"
            if task.request.samples and isinstance(group.row.prompt, str) and "indices" in text:
                text += "\nCompletions are strings where the row's prompt is one."
            if not self._last_failure:
                self._warn(f"{text}\nSamples whose reward fails are left out, and counted.")
            self._last_failure = text
            yield from [None] * (task.request.samples or 1)

    def _combine(self, scores: Sequence[Score | None]) -> float | None:
        terms = []
        for reward, label, score in zip(self._rewards, self._labels, scores, strict=True):
            if score is None:
                continue
            prefix = f"reward/{label}" if len(scores) > 1 else "reward"
            for key, extra in score.extras.items():
                self._values[f"{prefix}/{key}"].append(extra)
            if score.value is not None:
                terms.append(reward.weight * score.value)
                if len(scores) > 1:
                    self._values[prefix].append(score.value)
        return math.fsum(terms) if terms and None not in scores else None


def _labels(rewards: Sequence[Reward]) -> list[str]:
    names = [Path(reward.function.rpartition(":")[2]).stem for reward in rewards]
    return [
        f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)
    ]


def _arguments(
    signature: Signature, data: Dataset, row: Row, texts: list[str], ids: list[list[int]]
) -> Iterator[dict[str, object]]:
    """What each call for one group could take: verl's form has a call per sample, TRL's one."""
    if signature.is_per_sample:
        for text in texts:
            yield {
                "data_source": row.values.get("data_source"),
                "solution_str": text,
                "ground_truth": data.answer(row),
                "extra_info": row.values.get("extra_info", row.values),
            }
        return
    is_chat = not isinstance(row.prompt, str)
    yield {name: [row.values.get(name)] * len(texts) for name in data.columns} | {
        "prompts": [row.prompt] * len(texts),
        "completions": [
            [{"role": "assistant", "content": text}] if is_chat else text for text in texts
        ],
        "completion_ids": ids,
    }
