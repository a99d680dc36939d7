"""A training run from start to end: resuming, logging, saving and evaluating between steps."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from rollmesh import files
from rollmesh.checkpoints import State, read_state, restore_optimizer
from rollmesh.dataset import Dataset, Row
from rollmesh.engine import core
from rollmesh.errors import InputError, RewardError
from rollmesh.evaluation import evaluate
from rollmesh.health import Health
from rollmesh.job import Job, open_job
from rollmesh.loggers import Timeline, check_loggers, open_loggers
from rollmesh.recipe import Recipe
from rollmesh.report.page import write_report
from rollmesh.run_folder import RunFolder
from rollmesh.stopping import Stopped, deferred_signals
from rollmesh.workers.launch import Workers

_COUNTS = ("skipped_updates", "trained_tokens", "unscored_samples")


def run_training(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    if recipe.sampling.temperature == 0:
        raise InputError(
            "`sampling.temperature` is 0, so a group's samples would all be the same and nothing "
            "would be learnt. Raise it; `eval.temperature: 0` makes evaluation alone greedy."
        )
    if recipe.eval.every and not recipe.data.eval:
        raise InputError("`eval.every` is set, but `data.eval` is not. Give it the held-out rows.")
    check_loggers(recipe)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(RunFolder(recipe))
        workers.collect_logs(folder.path / "logs")
        job = stack.enter_context(open_job(recipe, workers.pool, trains=True))
        return _Training(job, folder, stack).run()


class _Training:
    def __init__(self, job: Job, folder: RunFolder, stack: contextlib.ExitStack) -> None:
        assert job.train_data
        recipe = job.recipe
        self._job = job
        self._data: Dataset = job.train_data
        self._folder = folder
        self._steps_per_epoch = math.ceil(len(self._data.rows) / recipe.batch.rows)
        self._steps = recipe.steps or (recipe.epochs or 0) * self._steps_per_epoch
        self._health = Health(
            job.dtype,
            min(recipe.batch.rows, len(self._data.rows)) * recipe.batch.samples,
            self._steps,
        )

        checkpoint = folder.checkpoints.newest()
        state = read_state(checkpoint) if checkpoint else State(0, 0, self._data.fingerprint, {})
        self._check_resumable(state)
        self._reference = None
        if job.has_reference and state.step < self._steps:
            self._reference = job.load_model("reference")
            self._reference.offload([])  # before the policy needs its room
        self._policy = job.load_model("train", checkpoint=checkpoint, version=state.updates)
        self._policy.add_optimizer(job.optimization(self._steps))
        if checkpoint:
            restore_optimizer(checkpoint, self._policy)
            folder.checkpoints.prune(recipe.checkpoint.keep)
            job.progress.say(f"resuming from step {state.step} of {self._steps}")
        self._sampler = job.open_sampler(self._policy)
        folder.start(job, state.step, state.log_bytes)
        self._step = self._saved_step = state.step
        self._updates = state.updates  # at the end of that step

        self._log = stack.enter_context(open_loggers(recipe, state.step))
        self._timeline = Timeline(folder.path / "trace.json", job.pool) if recipe.trace else None
        if self._timeline:
            stack.callback(self._timeline.close)
        check_signals = stack.enter_context(deferred_signals(job.pool))
        self._monitor = core.Monitor(
            check_signals, self._timeline.trace if self._timeline else None
        )

    def run(self) -> dict[str, Any]:
        folder = self._folder
        try:
            self._evaluate_if_due()
            if self._step < self._steps:
                self._train()
        except (Stopped, RewardError):
            # Neither says anything against the weights, as a failure in the engine might.
            if self._step > self._saved_step and self._policy.version == self._updates:
                self._save()
            if self._saved_step:
                self._job.progress.say(
                    f"step {self._saved_step} is saved. The same command goes on from there."
                )
                write_report([folder.path], folder.path / "report.html")
            raise
        with files.whole_folder(folder.model) as model:
            self._job.save_model(self._policy, self._job.recipe.save_dtype, model)
        write_report([folder.path], folder.path / "report.html")

        result: dict[str, Any] = {"steps": self._steps, "model": str(folder.model)}
        evaluations = folder.evaluations()
        for key, step in (("eval_reward_before", 0), ("eval_reward_after", self._steps)):
            if step in evaluations:
                result[key] = evaluations[step]["reward"]
        return result

    def _check_resumable(self, state: State) -> None:
        path = self._folder.path
        if state.data_fingerprint != self._data.fingerprint:
            raise InputError(
                f"{path} holds a run to resume, but the prompts of `data.train` have changed. "
                "Undo that, or choose another `output`."
            )
        if state.step > self._steps:
            raise InputError(
                f"{path} is at step {state.step}, past this run's {self._steps}. Raise "
                "`steps`, or choose another `output`."
            )

    def _batches(self) -> Iterator[tuple[int, list[Row]]]:
        recipe = self._job.recipe
        first_epoch, skipped = divmod(self._step, self._steps_per_epoch)
        batches = itertools.chain.from_iterable(
            self._data.batches(
                recipe.batch.rows, f"{recipe.seed}/{epoch}" if recipe.data.shuffle else None
            )
            for epoch in itertools.count(first_epoch)
        )
        return zip(
            range(self._step + 1, self._steps + 1),
            itertools.islice(batches, skipped, None),
            strict=False,
        )

    def _train(self) -> None:
        job = self._job
        front = job.front(self._data, self._batches(), self._monitor)
        with job.progress.bar("training", self._steps, done=self._step) as advance:
            core.run_grpo(
                self._policy,
                self._sampler,
                self._reference,
                job.plan,
                job.grpo(),
                front,
                lambda record: self._end_step(record, advance),
            )

    def _end_step(self, record: core.Record, advance: Callable[[], None]) -> None:
        job = self._job
        if record.step == self._steps:
            job.scorer.require_success()
        metrics = {"step": record.step, **record.metrics, **job.scorer.take_metrics()}
        metrics.update({name: int(metrics[name]) for name in _COUNTS})
        self._folder.add_step(job, record, metrics)
        self._step, self._updates = record.step, self._policy.version
        self._log(self._step, metrics)
        job.progress.show_step(metrics, self._steps)
        for warning in self._health.review(metrics):
            job.progress.warn(warning)
        advance()
        if self._is_due(job.recipe.checkpoint.every):
            self._save()
        self._evaluate_if_due()
        if self._timeline:
            self._timeline.flush()

    def _is_due(self, every: int) -> bool:
        return self._step == self._steps or (every > 0 and self._step % every == 0)

    def _save(self) -> None:
        start = self._timeline.trace.now() if self._timeline else 0
        state = State(self._step, self._updates, self._data.fingerprint, self._folder.sync_logs())
        self._folder.checkpoints.save(state, self._job, self._policy)
        self._saved_step = self._step
        if self._timeline:
            self._timeline.trace.add("checkpoint", 0, start)

    def _evaluate_if_due(self) -> None:
        job = self._job
        is_due = self._step == 0 or self._is_due(job.recipe.eval.every)
        if job.eval_data and is_due and self._step not in self._folder.evaluations():
            result = evaluate(job, job.eval_data, self._sampler, self._monitor)
            self._folder.add_evaluation(self._step, result)
            self._log(self._step, {f"eval/{key}": value for key, value in result.items()})
