"""GRPO, its variants, PPO and distillation, in which the model learns from completions that it
samples."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.agents.agent import Agent
from rollmesh.agents.conversations import Conversations, name_call
from rollmesh.agents.replies import encode_replies
from rollmesh.config.recipe import Recipe
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.rows import RowDataset
from rollmesh.errors import InputError
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job, ResumedChoices
from rollmesh.planning.step_description import SequenceLengths
from rollmesh.planning.workloads import (
    count_eval_samples,
    find_eval_temperature,
    plan_online,
    size_episodes,
    size_samples,
)
from rollmesh.rewards.arguments import RolloutGroup
from rollmesh.rewards.completion import Completion
from rollmesh.rewards.manager import RewardManager
from rollmesh.rewards.metrics import RolloutMetrics
from rollmesh.rewards.row_batch import RowBatch
from rollmesh.trainer import engine_settings
from rollmesh.trainer.algorithms.base import CRITIC, Algorithm, Batches, Evaluation, Observe
from rollmesh.trainer.algorithms.inputs import (
    load_agent_rows,
    load_prompts,
    open_pool,
    open_responders,
)
from rollmesh.trainer.algorithms.sample_log import SampleDescriber, split_episodes
from rollmesh.trainer.algorithms.teacher import Teacher
from rollmesh.trainer.checkpoints import CheckpointState
from rollmesh.trainer.eval_metrics import summarise, summarise_losses, summarise_parts
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.user_code.protocol import TrainerState

# The rows in one evaluation batch. The engine runs as many as its KV cache holds, and starts the
# next as each one ends. The evaluation graph's edges must hold this many groups, since a reward
# with `per: batch` keeps groups waiting there for any other row of the batch.
_EVALUATION_ROWS = 1024
# Evaluation batches are smaller with an environment or an agent, since all episodes start at once.
_EVALUATION_EPISODES = 512
_WAIT_SECONDS = 0.05
# The engine's metrics that mean nothing in a run without rewards.
_REWARD_METRICS = ("reward", "unscored_samples", "flat_groups", "clipped")


class _Rollouts(NamedTuple):
    """How the engine gets the samples and the rewards of one pass."""

    callbacks: core.RunCallbacks
    sampling: core.SamplingParams
    pause: Callable[[], None] = lambda: None  # frees the sampler's workers between two steps


class OnlineAlgorithm(Algorithm[PromptRow]):
    _sampler: core.WeightReplica

    def __init__(
        self,
        recipe: Recipe,
        place: core.WorkerPool | ClusterSpec,
        stack: contextlib.ExitStack,
        earlier: ResumedChoices | None,
        *,
        trains: bool,
    ) -> None:
        # The pools start first, so that they import the user's code while the tokenizer loads.
        self._pools = pools = {
            kind: stack.enter_context(open_pool(recipe, kind)) for kind in recipe.functions
        }
        self._agent = Agent(recipe, stack) if recipe.agent else None
        super().__init__(Job(recipe, place, earlier, trains=trains), recipe)
        self.main_metric = "reward" if recipe.has_rewards else "divergence"
        self._teacher: Teacher | None = None
        self._tools, self._environments = open_responders(
            recipe, pools["tool"], pools["environment"], self.job.progress.warn
        )
        self._rewards = RewardManager(
            self.job,
            recipe,
            pools["reward"],
            episodes_have_rewards=bool(
                self._environments.traits.has_reward
                if self._environments
                else self._agent and recipe.has_rewards
            ),
        )
        self._steps = self._steps_done = self._batches_done = 0
        self._step_metrics = RolloutMetrics()
        _ = self.job.grammar  # a format that cannot be enforced fails before the data loads
        self._data, sizes = self._load_data(trains)
        calls = [model.call for model in self._rewards.models.values()]
        self.job.tower.reserve_for(self._data.values(), recipe.batch.rows)
        plan_online(self.job, recipe, sizes, calls, trains=trains)
        self._describers = {
            key: SampleDescriber(recipe, self.job.tokenizer, each)
            for key, each in self._data.items()
        }
        self._warn(trains)

    @property
    def data(self) -> dict[str, RowDataset[PromptRow]]:
        return dict(self._data)

    def source_files(self) -> list[Path]:
        paths = {path for pool in self._pools.values() for path in pool.source_files}
        paths.update(self._agent.template.source_files if self._agent else ())
        words = (word for tool in self.recipe.tools for word in tool.mcp if word.endswith(".py"))
        paths.update(filter(Path.is_file, map(Path, words)))
        return sorted(paths.union(filter(None, [self.recipe.sampling.format_file])))

    def prepare(
        self, files: OwnedFiles, batches: Batches[PromptRow], check: Callable[[], None]
    ) -> None:
        self._load_reward_models()
        self.job.load_tower()

    def load(self, steps: int, checkpoint: Path | None, state: CheckpointState) -> None:
        job, calls = self.job, self.job.plan.calls
        self._steps, self._steps_done = steps, state.step
        self._batches_done = state.step + state.extra_batches
        frozen = None
        if "teacher" in calls:
            self._teacher = Teacher(job, self.recipe, "train")
        if "reference" in calls and not job.is_base_the_reference:
            frozen = job.load_frozen("reference", "reference", job.reference)
            frozen.offload([])  # if the plan offloads it, this makes room for the policy to load
        policy = self._load_trainable("", steps, checkpoint, state)
        frozen = frozen or policy.base
        critic = (
            self._load_trainable(CRITIC, steps, checkpoint, state).engine_model
            if "values" in calls
            else None
        )
        self._open_sampler()
        self.swapped_rows = dict(state.swapped_rows)
        # The engine does not own these replicas, so they are kept alive here.
        self._reference = (
            job.open_replica("reference", frozen) if frozen and "reference" in calls else None
        )
        self._values = job.open_replica("values", critic) if critic else None

    def move_sampler(self) -> None:
        self._sampler.unload()
        self._open_sampler()

    def _open_sampler(self) -> None:
        # An agent runs ahead by starting its episodes early, and its sampler gets every update.
        is_stale = self.recipe.max_staleness > 0 and not self._agent
        policy = self.policy.engine_model
        self._sampler = self.job.open_replica("generate", policy, may_be_stale=is_stale)
        self.stale_sampler = self._sampler if is_stale else None

    def _list_models(self) -> core.OnlineModels:
        critic = self.trainables.get(CRITIC)
        return core.OnlineModels(
            self.policy.engine_model,
            self._sampler,
            self._reference,
            critic.engine_model if critic else None,
            self._values,
            self._teacher.engine_teacher if self._teacher else None,
        )

    def load_for_evaluation(self, check: Callable[[], None]) -> None:
        self._load_reward_models()
        self.job.load_tower()
        if "teacher" in self.job.plan.calls:
            self._teacher = Teacher(self.job, self.recipe, "generate")
        policy = self.job.load_frozen("generate", "policy", self.job.pretrained)
        self._sampler = self.job.open_replica("generate", policy)

    def train(
        self,
        steps: range,
        batches: Batches[PromptRow],
        hooks: core.ExecutionHooks,
        observe: Observe,
    ) -> None:
        recipe = self.recipe
        data, samples = self._data["train"], recipe.batch.samples
        with self._open_rollouts(
            data,
            self._apply_swaps(batches),
            hooks,
            samples,
            recipe.sampling.temperature,
            trains=True,
        ) as (callbacks, sampling, pause):

            def end_step(record: core.StepRecord) -> None:
                pause()
                observe(record)

            run = self._describe_run(steps, sampling)
            core.run_online(self._list_models(), run, callbacks, end_step)

    def _describe_run(self, steps: range, sampling: core.SamplingParams) -> core.OnlineConfig:
        recipe = self.recipe
        return core.OnlineConfig(
            steps=core.Range(steps.start, len(steps)),
            rows=min(recipe.batch.rows, len(self._data["train"].rows)),
            updates=engine_settings.update_schedule(recipe.batch),
            sampling=sampling,
            advantage=engine_settings.advantage_config(recipe),
            loss=engine_settings.loss_config(
                self.job,
                recipe.loss.kind,
                is_stale=recipe.max_staleness > 0,
                distils=bool(self._teacher),
            ),
            value_clip=recipe.critic.clip,
            streams=recipe.stream,
            max_staleness=recipe.max_staleness,
            resample=recipe.batch.resample,
        )

    def evaluate(self, hooks: core.ExecutionHooks) -> Evaluation:
        recipe, data, settings = self.recipe, self._data["eval"], self.recipe.eval
        temperature, samples = find_eval_temperature(recipe), count_eval_samples(recipe)
        has_episodes = recipe.environment or recipe.agent
        size = max(1, _EVALUATION_EPISODES // samples) if has_episodes else _EVALUATION_ROWS
        if data.largest_image:  # the plan has room for the features of a step's rows
            size = min(size, recipe.batch.rows)
        # Every evaluation uses the sampling noise of batch 0, so that two evaluations differ only
        # through the weights.
        batches = ((0, rows) for rows in data.batches(size))
        groups: list[core.Group] = []
        with (
            self._open_rollouts(
                data, batches, hooks, samples, temperature, trains=False
            ) as rollouts,
            self.job.progress.bar("evaluating", len(data.rows)) as advance,
        ):

            def observe(group: core.Group) -> None:
                groups.append(group.without_results())
                advance(1)

            core.evaluate(self._sampler, rollouts.sampling, rollouts.callbacks, observe)
        groups.sort(key=lambda group: group.prompt.row)
        metrics, parts, logged = {}, data.list_parts(), self._rewards.take_metrics(0)
        if recipe.has_rewards:
            if not self.trainables:
                self._rewards.failure_monitor.finish(data)
            rewards = {
                each.prompt.row: [episode[0].reward for episode in split_episodes(each)]
                for each in groups
            }
            metrics = summarise_parts(
                rewards, parts, lambda rows: summarise(rows, settings.pass_reward)
            )
        if self._teacher:
            metrics |= summarise_parts(
                self._measure_divergences(self._teacher, groups, hooks),
                parts,
                lambda rows: {
                    "divergence": summarise_losses(rows)["divergence"],
                    "rows": len(rows),
                },
            )
        return Evaluation(
            metrics | logged.metrics({"step", *metrics}),
            list(self._describers["eval"].describe_held_out(groups, parts, logged)),
        )

    def finish_step(
        self, record: core.StepRecord, last_batch: int, *, is_last: bool
    ) -> dict[str, float]:
        if is_last and self.recipe.has_rewards:
            self._rewards.failure_monitor.finish(self._data["train"])
        self._steps_done, self._batches_done = record.step, last_batch
        self.swapped_rows.pop(last_batch, None)
        self._step_metrics = self._rewards.take_metrics(last_batch)
        unused = () if self.recipe.has_rewards else _REWARD_METRICS
        metrics = {key: value for key, value in record.metrics.items() if key not in unused}
        return metrics | self._step_metrics.metrics({"step", "epoch", *record.metrics})

    def describe_samples(self, record: core.StepRecord) -> Iterator[dict[str, object]]:
        return self._describers["train"].describe_step(record, self._step_metrics)

    def _load_data(self, trains: bool) -> tuple[dict[str, PromptDataset], SequenceLengths]:
        job, recipe, check = self.job, self.recipe, self._check_data
        if agent := self._agent:
            agent.load()
            splits = load_agent_rows(recipe, job.tokenizer, agent, trains=trains, check=check)
            return splits, size_episodes(recipe, job.max_positions, job.planned_work)
        splits = load_prompts(
            recipe,
            job.tokenizer,
            job.max_positions,
            self._tools.schemas,
            trains=trains,
            check=check,
        )
        longest, limit = (
            max(data.longest_prompt for data in splits.values()),
            recipe.data.max_prompt_tokens,
        )
        if recipe.environment:  # its `reset` may lengthen a prompt
            longest = min(
                job.room_for_prompts(limit), limit or longest + recipe.sampling.max_new_tokens
            )
        mean = next(iter(splits.values())).mean_prompt
        return splits, size_samples(recipe, longest, mean, job.planned_work)

    def _apply_swaps(self, batches: Batches[PromptRow]) -> Batches[PromptRow]:
        """Gives a resumed run the rows that slow episodes had left for later batches."""
        swapped = dict(self.swapped_rows)
        rows = {row.number: row for row in self._data["train"].rows} if swapped else {}
        for number, batch in batches:
            yield number, [rows[each] for each in swapped[number]] if number in swapped else batch

    def _measure_divergences(
        self, teacher: Teacher, groups: list[core.Group], hooks: core.ExecutionHooks
    ) -> dict[int, core.GroupLoss]:
        """Measures a step's worth of groups at a time, which bounds the teacher's stored states."""
        size = self.recipe.batch.rows
        with teacher.measuring(self._sampler) as measure:
            chunks = (groups[first : first + size] for first in range(0, len(groups), size))
            losses = itertools.chain.from_iterable(measure(chunk, hooks.poll) for chunk in chunks)
            return {group.prompt.row: loss for group, loss in zip(groups, losses, strict=True)}

    def _check_data(self, data: PromptDataset) -> None:
        self._rewards.check(data)
        if data.largest_image and self.job.others:
            key, other = next(iter(self.job.others.items()))
            raise InputError(
                f"{data.name} has images, but {key} {other.name} would not get its own tower's "
                f"features of them. Remove `{key}`, or train on text."
            )
        if data.largest_image and (
            model := next(filter(None, (each.model for each in self.recipe.reward)), None)
        ):
            raise InputError(
                f"{data.name} has images, but reward model {model} would be given only the text. "
                "Score the completions with a reward function."
            )
        if self._environments:
            self._environments.check(data)
        # Encode a dummy tool reply, so that a template which cannot render one fails before
        # training. The -1 stands for the last token of a turn, and matches no real id.
        if self._tools.schemas:
            reply = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": "1"}
            chat = data.chat(data.rows[0])
            encode_replies(self.job.tokenizer, chat, [reply], -1, [name_call(0, "tool")])

    def _warn(self, trains: bool) -> None:
        recipe, warn, calls = self.recipe, self.job.progress.warn, self.job.plan.calls
        if any("\\n" in stop for stop in recipe.sampling.stop):
            warn('`sampling.stop` holds a backslash and an n. A newline is written "\\n".')
        compares = recipe.has_rewards and recipe.advantage.compares_samples
        if trains and compares and recipe.batch.samples == 1:
            warn("`batch.samples` is 1, so every advantage is 0. GRPO needs 2 or more.")
        if (
            trains
            and recipe.max_staleness
            and not recipe.agent
            and set(calls["generate"].mesh.ranks) & set(calls["train"].mesh.ranks)
        ):
            warn(
                "`max_staleness` saves no time while generate and train share workers. Give each "
                "its own in `placement`."
            )

    def _load_reward_models(self) -> None:
        for model in self._rewards.models.values():
            model.load()

    def _find_progress(self, batch: int) -> tuple[int, TrainerState]:
        """Returns the progress that reward functions see: the steps done, and TRL's
        `trainer_state`.

        Both count the steps before the one that trains on `batch`, so neither depends on how far
        generation runs ahead of training. `batch` is 0 in an evaluation.
        """
        recipe = self.recipe
        batches_done = batch - 1 if batch else self._batches_done
        steps_done = self._steps_done
        if not recipe.batch.resample:  # without resampling, each step has one batch
            steps_done += batches_done - self._batches_done
        train, updates = self._data.get("train"), recipe.batch.updates_per_step
        batches_per_epoch = train.count_batches(recipe.batch.rows) if train else 1
        # `max_steps` is never 0, since rewards may divide by it.
        return steps_done, TrainerState(
            global_step=steps_done * updates,
            max_steps=max(1, engine_settings.count_updates(recipe.optimizer, self._steps, updates)),
            epoch=batches_done / batches_per_epoch,
            num_train_epochs=math.ceil(self._steps / batches_per_epoch),
            train_batch_size=recipe.batch.rows * recipe.batch.samples // recipe.batch.updates,
            eval_steps=recipe.eval.every * updates,
            save_steps=recipe.checkpoint.every * updates,
        )

    @contextlib.contextmanager
    def _open_rollouts(
        self,
        data: PromptDataset,
        batches: Batches[PromptRow],
        hooks: core.ExecutionHooks,
        samples: int,
        temperature: float,
        *,
        trains: bool,
    ) -> Iterator[_Rollouts]:
        job, recipe = self.job, self.recipe
        if not self._agent:
            conversations = Conversations(
                data, job, recipe, self._tools, self._environments, batches, samples
            )
            callbacks = self._make_callbacks(
                data, conversations.next_batch, conversations.finish, hooks
            )
            callbacks.request_reply = conversations.request
            callbacks.receive_reply = conversations.receive
            has_turns = conversations.has_turns
            yield _Rollouts(
                callbacks, engine_settings.sampling(job, samples, temperature, has_turns=has_turns)
            )
            return
        from rollmesh.agents.rollouts import AgentRollouts  # the HTTP server is slow to import

        swapped_rows = self.swapped_rows if trains else None
        episodes = AgentRollouts(
            self._agent, job, recipe, self._sampler, batches, samples, temperature, swapped_rows
        )
        with contextlib.closing(episodes):
            callbacks = self._make_callbacks(data, episodes.next_batch, episodes.finish, hooks)
            callbacks.receive_group = episodes.receive_group
            yield _Rollouts(
                callbacks, engine_settings.sampling(job, samples, temperature), episodes.pause
            )

    def _make_callbacks(
        self,
        data: PromptDataset,
        next_batch: Callable[[], core.Batch | None],
        finish: Callable[
            [core.Group, RolloutMetrics], tuple[PromptRow, list[Completion], RowBatch]
        ],
        hooks: core.ExecutionHooks,
    ) -> core.RunCallbacks:
        """Returns callbacks for batches and rewards. `finish` makes completions of a group."""

        def request_rewards(group: core.Group) -> None:
            batch = group.step
            row, completions, row_batch = finish(group, self._rewards.rollout_metrics[batch])
            is_inline = (
                self._environments and self.recipe.reward and not self.recipe.reward_processes
            )
            episodes = [each.episode for each in completions if each.episode and is_inline]
            # A reward function may read what an `async` `get_reward` leaves in its instance.
            while not all(episode.wait(_WAIT_SECONDS) for episode in episodes):
                hooks.poll()
            instances = [episode.instance for episode in episodes]
            rollouts = RolloutGroup(data, row, completions, *self._find_progress(batch), instances)
            self._rewards.request(batch, rollouts, row_batch)

        callbacks = core.RunCallbacks(next_batch, hooks)
        callbacks.request_rewards = request_rewards
        callbacks.receive_rewards = self._rewards.receive
        return callbacks
