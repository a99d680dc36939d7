"""Gets a group's rewards from all of a recipe's sources, and combines them."""

import collections
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmesh.config.objects import PythonFunction
from rollmesh.config.recipe import Recipe
from rollmesh.data.prompts import PromptDataset
from rollmesh.data.row_formats import as_messages
from rollmesh.planning.job import Job
from rollmesh.rewards.arguments import ENVIRONMENTS_ADVICE, RolloutGroup
from rollmesh.rewards.completion import FinishedEpisode, SampleKey
from rollmesh.rewards.failure_monitor import RewardFailureMonitor
from rollmesh.rewards.functions import RewardFunction
from rollmesh.rewards.metrics import RolloutMetrics, is_finite
from rollmesh.rewards.models import ModelTask, open_reward_models
from rollmesh.rewards.row_batch import RowBatch
from rollmesh.user_code.pool import Pool
from rollmesh.user_code.protocol import Failure, Score, Scores

_WAIT_SECONDS = 0.02
# The wait for a batch's other rows is shorter, since their turns are answered on this thread.
_SAMPLING_WAIT_SECONDS = 0.005


@dataclass
class _Pending:
    batch: int
    group: RolloutGroup
    scored: RolloutGroup  # the same without the completions that are left out
    # These two are keyed by the reward's index in the recipe.
    row_batches: dict[int, RowBatch]  # the rows that a function scores together with this one
    model_tasks: dict[int, ModelTask]

    @property
    def episodes(self) -> list[FinishedEpisode]:
        return [each.episode for each in self.group.completions if each.episode]


class RewardManager:
    """Scores groups concurrently, and returns their rewards in the order of the requests."""

    def __init__(
        self, job: Job, recipe: Recipe, pool: Pool, *, episodes_have_rewards: bool
    ) -> None:
        """`pool` must have been opened with the recipe's reward functions, in their order.
        `episodes_have_rewards` says that the environment or the agent is a source of rewards."""
        self._recipe = recipe
        self._warn = job.progress.warn
        self._pool = pool
        self._episodes_have_rewards = episodes_have_rewards
        indices = [index for index, reward in enumerate(recipe.reward) if reward.function]
        self._functions = {
            index: RewardFunction(recipe.reward[index], recipe, pool, number, signature, self._warn)
            for number, (index, signature) in enumerate(
                zip(indices, pool.signatures(), strict=True)
            )
        }
        self.models = open_reward_models(job, recipe)
        names = [reward.name for reward in recipe.reward]
        self._sources = [f"reward {name}" for name in names]
        self._weights = [reward.weight for reward in recipe.reward]
        kind = "agent" if recipe.agent else "environment"
        owner = (
            recipe.agent.name
            if recipe.agent
            else recipe.environment and recipe.environment.function
        )
        self._episode_source = f"{kind} {owner}"
        if episodes_have_rewards:
            self._sources.append(self._episode_source)
            self._weights.append(1.0)
            names.append(kind)
        self._labels = _name_metrics(names)
        for index, reward in enumerate(recipe.reward):
            if isinstance(reward.function, PythonFunction):  # lambdas all have the same name
                self._sources[index] = f"reward {self._labels[index]}"
        self._pending: collections.deque[_Pending] = collections.deque()
        # The metrics that no step has logged yet, keyed by the batch's number.
        self.rollout_metrics: dict[int, RolloutMetrics] = collections.defaultdict(RolloutMetrics)
        weights = zip(self._sources, self._weights, strict=True)
        self.failure_monitor = RewardFailureMonitor(
            list(weights),
            recipe.batch.rows,
            self._warn,
            self._episode_source if recipe.agent else "",
        )

    def check(self, data: PromptDataset) -> None:
        for function in self._functions.values():
            function.check(data)

    def request(self, batch: int, group: RolloutGroup, row_batch: RowBatch) -> None:
        """`row_batch` has the rows that a reward with `per: batch` scores together with this one.
        They must all be requested without any of their rewards being received."""
        scored = group._replace(
            completions=[each for each in group.completions if not each.is_left_out]
        )
        alone = RowBatch([group.row.number])
        alone.add(scored)
        row_batch.add(scored)
        row_batches = {}
        for index, function in self._functions.items():
            is_batched = self._recipe.reward[index].per == "batch"
            rows = row_batches[index] = row_batch if is_batched else alone
            if rows.is_complete:
                groups = [each for each in rows.groups if each.completions]
                rows.tasks[index] = function.submit(groups) if groups else []
        model_tasks = {}
        for index, model in self.models.items() if scored.completions else ():
            row = group.row
            prompt = as_messages(row.prompt, "user") if row.is_chat else row.prompt
            model_tasks[index] = model.submit(prompt, scored.completions)
        self._pending.append(_Pending(batch, group, scored, row_batches, model_tasks))

    def receive(self) -> list[float | None] | None:
        """Returns the oldest group's rewards, or None if they are not ready after a short wait."""
        if not self._wait(self._pending[0]):
            return None
        pending = self._pending.popleft()
        group, rollout_metrics = pending.group, self.rollout_metrics[pending.batch]
        by_source = list(self._list_outcomes(pending))
        outcomes_of_episodes = [episode.outcome for episode in pending.episodes]
        for episode in pending.episodes:
            episode.release()
        if not by_source and not outcomes_of_episodes:  # distillation needs no reward
            return [None] * len(group.completions)
        if len(by_source) > 1:
            for key, *outcomes in zip(_list_keys(group), *by_source, strict=True):
                values = (each.value if isinstance(each, Score) else None for each in outcomes)
                rollout_metrics.rewards[key] = {
                    label: value if value is not None and is_finite(value) else None
                    for label, value in zip(self._labels, values, strict=True)
                }
        # An episode's failure is reported first, since it may be why a reward function has failed.
        failures = {
            at: self._report(self._episode_source, group, outcome)
            for at, outcome in enumerate(outcomes_of_episodes)
            if isinstance(outcome, Failure)
        }
        sums = [
            self._combine(group, rollout_metrics, [outcomes[at] for outcomes in by_source])
            for at in range(len(group.completions))
        ]
        totals = [failures.get(at, total) for at, total in enumerate(sums)]
        rewards = [None if isinstance(total, Failure) else total for total in totals]
        failed = sum(isinstance(total, Failure) for total in totals)
        rollout_metrics.add("failed_rewards", failed)
        # An agent's rows arrive as they end, so their failures come together. That makes a short
        # series no sign of an outage, nor any series within an evaluation's large batches.
        has_agent = bool(self._recipe.agent)
        self.failure_monitor.review(
            group.data,
            [any(_is_number(outcome) for outcome in outcomes) for outcomes in by_source],
            has_failed=failed == len(totals),
            environment_has_failed=len(failures) == len(totals) and not has_agent,
            may_end_run=group.data.is_for_training or not has_agent,
        )
        return rewards

    def take_metrics(self, last_batch: int) -> RolloutMetrics:
        """Removes and returns the metrics of the batches up to `last_batch`, whose groups must all
        have been received."""
        taken = RolloutMetrics()
        for batch in sorted(batch for batch in self.rollout_metrics if batch <= last_batch):
            taken.extend(self.rollout_metrics.pop(batch))
        return taken

    def _wait(self, pending: _Pending) -> bool:
        deadline = time.monotonic() + _WAIT_SECONDS
        for index, rows in pending.row_batches.items():
            if not rows.is_complete:
                self._pool.poll(_SAMPLING_WAIT_SECONDS)
                return False
            while not rows.has_outcomes(index):
                if self._functions[index].settle(rows.tasks[index]):
                    self._read_results(index, rows, self.rollout_metrics[pending.batch])
                elif time.monotonic() > deadline:
                    return False
                else:
                    self._pool.poll(_WAIT_SECONDS)
        for task in pending.model_tasks.values():
            task.wait(_WAIT_SECONDS)
            self._pool.poll(0)
            if task.result is None:
                return False
        return all(episode.wait(_WAIT_SECONDS) for episode in pending.episodes)

    def _read_results(self, index: int, rows: RowBatch, rollout_metrics: RolloutMetrics) -> None:
        keys = [key for group in rows.groups for key in _list_keys(group)]
        samples_per_call = len(keys) // max(1, len(rows.tasks[index]))
        spans_rows = samples_per_call > max(len(group.completions) for group in rows.groups)
        scope = "with the other rows of its batch, " if spans_rows else ""
        outcomes: list[Score | Failure] = []
        for task in rows.tasks[index]:
            if isinstance(task.result, Failure):
                outcomes += [replace(task.result, text=scope + task.result.text)] * samples_per_call
            elif isinstance(task.result, Scores):
                outcomes += task.result.scores
                rollout_metrics.add_log(task.result.log, keys)
        rows.set_outcomes(index, outcomes)

    def _list_outcomes(self, pending: _Pending) -> Iterator[Sequence[Score | Failure]]:
        """Yields, for each source of rewards, its outcome for each sample."""
        for index in range(len(self._recipe.reward)):
            outcomes: Iterator[Score | Failure]
            if index in self.models:
                task = pending.model_tasks.get(index)
                outcomes = iter((task and task.result) or ())
            else:
                outcomes = iter(pending.row_batches[index].outcomes(index, pending.scored))
            yield [
                Score(None, {}) if each.is_left_out else next(outcomes)
                for each in pending.group.completions
            ]
        if self._episodes_have_rewards:
            yield [episode.outcome for episode in pending.episodes]

    def _combine(
        self,
        group: RolloutGroup,
        rollout_metrics: RolloutMetrics,
        outcomes: Sequence[Score | Failure],
    ) -> float | Failure | None:
        """Returns one sample's weighted sum. If any term has failed, the sum fails, since a partial
        sum would rank the sample wrongly."""
        terms, failure = [], None
        for source, label, weight, outcome in zip(
            self._sources, self._labels, self._weights, outcomes, strict=True
        ):
            if isinstance(outcome, Failure):
                failure = self._report(source, group, outcome)
                continue
            prefix = f"reward/{label}" if len(outcomes) > 1 else "reward"
            for key, extra in outcome.extras.items():
                rollout_metrics.add(f"{prefix}/{key}", extra)
            if outcome.value is None:
                continue
            if not (is_finite(outcome.value) and is_finite(weight * outcome.value)):
                failure = self._report(source, group, _not_finite(outcome.value, weight))
                continue
            terms.append(weight * outcome.value)
            if len(outcomes) > 1:
                rollout_metrics.add(prefix, outcome.value)
        if failure or not terms:
            return failure
        total = math.fsum(terms)
        if not is_finite(total):
            return self._report("the sum of the rewards", group, _not_finite(total, 1))
        return total

    def _report(self, source: str, group: RolloutGroup, failure: Failure) -> Failure:
        text = f"{source}, on {group.data.place(group.row)}, {failure.text}"
        if "string indices" in text and isinstance(group.row.prompt, str):
            text += "\nCompletions are strings where the row's prompt is one."
        if "KeyError: 'environments'" in text:
            text += f"\n{ENVIRONMENTS_ADVICE}"
        self.failure_monitor.note_failure(text)
        return failure


def _list_keys(group: RolloutGroup) -> list[SampleKey]:
    return [each.name(group.row.number) for each in group.completions]


def _is_number(outcome: Score | Failure) -> bool:
    return isinstance(outcome, Score) and outcome.value is not None


def _not_finite(value: float, weight: float) -> Failure:
    weighted = f" with a weight of {weight:g}" if is_finite(value) else ""
    return Failure(
        f"gave {value:g}{weighted}, which is not finite in float32. Give a finite number, or None "
        "where the reward does not apply."
    )


def _name_metrics(sources: Sequence[str]) -> list[str]:
    """Returns each source's short name. Equal names get their position as a suffix."""
    names = [Path(source.rpartition(":")[2]).name.removesuffix(".py") for source in sources]
    while repeated := {name for name in names if names.count(name) > 1}:
        names = [f"{name}_{at}" if name in repeated else name for at, name in enumerate(names, 1)]
    return names
