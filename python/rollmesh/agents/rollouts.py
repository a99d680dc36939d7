"""Runs an agent's episodes batch by batch, and hands the engine each group that they complete."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from rollmesh._engine import core
from rollmesh.agents.agent import Agent
from rollmesh.agents.episode_session import EpisodeRules, EpisodeSession
from rollmesh.agents.episodes import AgentEpisode
from rollmesh.config.recipe import Recipe
from rollmesh.data.prompts import PromptRow
from rollmesh.planning.job import Job
from rollmesh.planning.workloads import find_agent_context
from rollmesh.rewards.completion import Completion
from rollmesh.rewards.metrics import RolloutMetrics
from rollmesh.rewards.row_batch import RowBatch, divide_rows
from rollmesh.serving.engine_client import EngineClient
from rollmesh.user_code.agent_pool import AgentPool

_WAIT_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class _Group:
    row: PromptRow
    episodes: list[AgentEpisode] = dataclasses.field(default_factory=list)
    last_batch: int = 0  # the latest batch that may train on it, given the weights it began with
    row_batch: RowBatch | None = None
    is_taken: bool = False

    @property
    def is_complete(self) -> bool:
        return bool(self.episodes) and all(each.result is not None for each in self.episodes)


@dataclasses.dataclass(eq=False)
class _Batch:
    number: int  # it decides the sampling noise, and is 0 for every batch of an evaluation
    groups: list[_Group]


class AgentRollouts:
    """The episodes of one training or evaluation pass.

    With `max_staleness`, the episodes of that many later batches start early, and go on across
    updates. A batch whose group is slow swaps it for a finished group of a later batch, if the slow
    one would not be too stale there.
    """

    def __init__(
        self,
        agent: Agent,
        job: Job,
        recipe: Recipe,
        sampler: core.WeightReplica,
        batches: Iterator[tuple[int, list[PromptRow]]],
        samples: int,
        temperature: float,
        swapped_rows: dict[int, list[int]] | None,
    ) -> None:
        """`swapped_rows` gets the row numbers of each batch that a swap changes. It is None in an
        evaluation."""
        self._agent, self._endpoint, self._recipe = agent, agent.endpoint, recipe
        self._source, self._samples, self._swapped_rows = batches, samples, swapped_rows
        self._trains = swapped_rows is not None
        self._ahead = recipe.max_staleness if self._trains else 0
        self._overlaps = self._ahead > 0 and _can_always_sample(job.plan)
        self._replicas = job.plan.calls["generate"].mesh.shape.dp
        self._service = core.GenerationService(sampler, job.tokenizer.unknown_ids, self._trains)
        self._rules = EpisodeRules(
            agent.model,
            job.tokenizer,
            job.grammar_compiler,
            recipe.sampling.model_copy(update={"temperature": temperature}),
            job.output_format,
            find_agent_context(recipe, job.max_positions),
            agent.settings.max_calls,
            self._service,
            EngineClient(self._service, self._endpoint.metrics),
        )
        self._batches: list[_Batch] = []  # those that have been read, from the one being sampled on
        self._announced = 0  # how many of them the engine has been given
        self._has_begun = False  # whether the first of them is being sampled
        self._taken: dict[tuple[int, int], _Group] = {}  # by the batch's and the row's number
        self._changed = asyncio.Event()
        self._pool = self._endpoint.run(self._open())

    def close(self) -> None:
        self.pause()
        self._endpoint.run(self._abandon())

    def pause(self) -> None:
        """Frees the sampler's workers for other commands. Open requests wait meanwhile."""
        self._service.close()

    def next_batch(self) -> core.Batch | None:
        return self._endpoint.run(self._announce())

    def receive_group(self, _: int) -> core.Group | None:
        taken = self._endpoint.run(self._take_group())
        if not taken:
            return None
        index, group, is_last = taken
        if is_last and not self._overlaps:
            self.pause()
        assembled = core.assemble_group(
            group.row.number, [episode.list_recorded_calls() for episode in group.episodes]
        )
        assembled.index = index
        return assembled

    def finish(
        self, group: core.Group, metrics: RolloutMetrics
    ) -> tuple[PromptRow, list[Completion], RowBatch]:
        """Returns what rewards need of a group, and adds its counts and calls to `metrics`."""
        own = self._taken.pop((group.step, group.prompt.row))
        completions = [each.as_completion(at) for at, each in enumerate(own.episodes)]
        for episode, completion in zip(own.episodes, completions, strict=True):
            metrics.add("failed_episodes", completion.is_left_out)
            metrics.add("restarted_episodes", episode.restarts)
            if not completion.is_left_out:
                metrics.add("calls", len(episode.calls))
                metrics.calls[completion.name(own.row.number)] = episode.describe_calls()
        assert own.row_batch
        return own.row, completions, own.row_batch

    # The remaining methods run on the endpoint's event loop.

    async def _open(self) -> AgentPool:
        self._rules.engine_client.listen()
        return self._endpoint.open_pool()

    async def _abandon(self) -> None:
        for batch in self._batches:
            for episode in (each for group in batch.groups for each in group.episodes):
                episode.abandon()
        self._rules.engine_client.stop_listening()
        self._endpoint.close_pool(self._pool)

    def _read_batches(self, count: int) -> None:
        while len(self._batches) < count and (read := next(self._source, None)):
            self._batches.append(_Batch(read[0], list(map(_Group, read[1]))))

    async def _announce(self) -> core.Batch | None:
        self._read_batches(self._announced + 1)
        if self._announced == len(self._batches):
            return None
        batch = self._batches[self._announced]
        self._announced += 1
        return core.Batch(batch.number, [core.Group(core.Prompt(0, []), [])] * len(batch.groups))

    async def _take_group(self) -> tuple[int, _Group, bool] | None:
        """Returns a complete group of the current batch, after its index, and whether it is the
        batch's last."""
        batch = self._batches[0]
        if not self._has_begun:
            self._begin()
        if not self._find_ready(batch):
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WAIT_SECONDS)
        if not (group := self._find_ready(batch)):
            return None
        if not group.row_batch:
            rows = [each.row.number for each in batch.groups]
            row_batches = divide_rows(rows, self._recipe.batch.rows)
            for each in batch.groups:
                each.row_batch = row_batches[each.row.number]
        group.is_taken, self._taken[batch.number, group.row.number] = True, group
        if is_last := all(each.is_taken for each in batch.groups):
            del self._batches[0]
            self._announced, self._has_begun = self._announced - 1, False
        return batch.groups.index(group), group, is_last

    def _begin(self) -> None:
        self._has_begun = True
        self._read_batches(1 + self._ahead)
        current = self._batches[0]
        for batch in self._batches[: 1 + self._ahead]:
            for position, group in enumerate(batch.groups):
                if not group.episodes:
                    group.last_batch = current.number + self._ahead
                    self._start_episodes(batch, position)
        if self._overlaps or not self._find_ready(current):
            self._service.open()

    def _start_episodes(self, batch: _Batch, position: int) -> None:
        group, samples = batch.groups[position], self._samples
        for sample in range(samples):
            name = f"{self._recipe.seed}/{batch.number}/{group.row.number}/{sample}"
            # A row's episodes stay together where they can, and so share their prompt's cache.
            replica = (
                (position * samples + sample) * self._replicas // (len(batch.groups) * samples)
            )
            group.episodes.append(
                AgentEpisode(
                    self._endpoint,
                    self._pool,
                    self._rules,
                    functools.partial(EpisodeSession, self._rules, name, replica),
                    functools.partial(self._agent.make_arguments, group.row),
                    self._changed.set,
                    trains=self._trains,
                )
            )

    def _find_ready(self, batch: _Batch) -> _Group | None:
        """A batch that may swap groups gives none away until it is whole."""
        if self._ahead and not self._make_whole(batch):
            return None
        return next((each for each in batch.groups if each.is_complete and not each.is_taken), None)

    def _make_whole(self, batch: _Batch) -> bool:
        """Swaps all of a batch's incomplete groups for complete ones, or else none."""
        orders = {each: list(each.groups) for each in self._batches}

        def has_row(holder: _Batch, group: _Group) -> bool:
            return any(each.row.number == group.row.number for each in orders[holder])

        for at, slow in enumerate(batch.groups):
            if slow.is_complete:
                continue
            candidates = (
                (later, place)
                for later in self._batches[1:]
                if later.number <= slow.last_batch and not has_row(later, slow)
                for place, group in enumerate(orders[later])
                if group.is_complete and not has_row(batch, group)
            )
            if not (found := next(candidates, None)):
                return False
            later, place = found
            orders[batch][at], orders[later][place] = orders[later][place], slow
        for each, groups in orders.items():
            if groups != each.groups and self._swapped_rows is not None:
                each.groups = groups
                self._swapped_rows[each.number] = [group.row.number for group in groups]
        return True


def _can_always_sample(plan: core.Plan) -> bool:
    """Whether the sampler keeps its workers and its weights while the other calls run."""
    others = dict(plan.calls)
    sampler = others.pop("generate")
    taken = {rank for call in others.values() for rank in call.mesh.ranks}
    return not sampler.options.offload and taken.isdisjoint(sampler.mesh.ranks)
