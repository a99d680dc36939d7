"""A training run from start to end: resuming, logging, saving and evaluating between steps."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from rollmesh import files
from rollmesh.algorithms.base import CRITIC, Algorithm, Batches
from rollmesh.algorithms.choice import open_algorithm
from rollmesh.checkpoints import State, read_state
from rollmesh.engine import core
from rollmesh.errors import InputError, RewardError
from rollmesh.health import Health
from rollmesh.loggers import Timeline, check_loggers, open_loggers
from rollmesh.recipe import Recipe
from rollmesh.report.page import write_report
from rollmesh.run_folder import RunFolder
from rollmesh.stopping import Stopped, check_workers, deferred_signals
from rollmesh.workers.launch import Workers

_COUNTS = ("skipped_updates", "trained_tokens", "unscored_samples", "spare_groups")


def run_training(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    if recipe.is_online and recipe.sampling.temperature == 0:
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
        earlier = folder.find_placement(workers.pool.size)
        algorithm = stack.enter_context(
            open_algorithm(recipe, workers.pool, trains=True, earlier=earlier)
        )
        return _Training(algorithm, folder, stack).run()


class _Training:
    def __init__(
        self, algorithm: Algorithm[Any], folder: RunFolder, stack: contextlib.ExitStack
    ) -> None:
        self._algorithm = algorithm
        self._job = job = algorithm.job
        self._recipe = recipe = algorithm.recipe
        self._data = algorithm.data["train"]
        self._folder = folder
        self._batches_per_epoch = math.ceil(len(self._data.rows) / recipe.batch.rows)
        self._steps = recipe.steps or (recipe.epochs or 0) * self._batches_per_epoch
        self._health = Health(
            job.dtype,
            min(recipe.batch.rows, len(self._data.rows)) * recipe.batch.samples,
            self._steps,
        )

        checkpoint = folder.checkpoints.newest()
        state = read_state(checkpoint) if checkpoint else State(0, 0, self._data.fingerprint, {})
        self._check_resumable(state)
        self._step = self._saved_step = state.step
        self._extra_batches = state.extra_batches
        folder.describe(job)
        algorithm.prepare(folder.path, self._batches(self._steps), lambda: check_workers(job.pool))
        algorithm.load(self._steps, checkpoint, state)
        folder.rewind(state.step, state.log_bytes)
        self._versions = self._read_versions()  # at the end of `_step`
        if checkpoint:
            folder.checkpoints.prune(recipe.checkpoint.keep)
            job.progress.say(f"resuming from step {state.step} of {self._steps}")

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
            if self._step > self._saved_step and self._read_versions() == self._versions:
                self._save()
            if self._saved_step:
                self._job.progress.say(
                    f"step {self._saved_step} is saved. The same command goes on from there."
                )
                write_report([folder.path], folder.path / "report.html")
            raise
        policy = self._algorithm.policy
        with files.whole_folder(folder.model) as model:
            policy.save_model(model, self._recipe.save_dtype)
        if self._recipe.lora:
            with files.whole_folder(folder.adapter) as adapter:
                policy.save_adapters(adapter)
        write_report([folder.path], folder.path / "report.html")

        result: dict[str, Any] = {"steps": self._steps, "model": str(folder.model)}
        if self._recipe.lora:
            result["adapter"] = str(folder.adapter)
        evaluations = folder.evaluations()
        headline = self._algorithm.headline
        for when, step in (("before", 0), ("after", self._steps)):
            if step in evaluations:
                result[f"eval_{headline}_{when}"] = evaluations[step][headline]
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

    def _read_versions(self) -> dict[str, int]:
        return {name: each.hosted.version for name, each in self._algorithm.learners.items()}

    def _batches(self, last_step: int) -> Batches[Any]:
        """From the next one on. With resampling, it is not known how many the steps will take."""
        recipe = self._recipe
        done = self._step + self._extra_batches
        first_epoch, skipped = divmod(done, self._batches_per_epoch)
        batches = itertools.chain.from_iterable(
            self._data.batches(
                recipe.batch.rows, f"{recipe.seed}/{epoch}" if recipe.data.shuffle else None
            )
            for epoch in itertools.count(first_epoch)
        )
        end = None if self._resamples else skipped + last_step - self._step
        return enumerate(itertools.islice(batches, skipped, end), done + 1)

    @property
    def _resamples(self) -> bool:
        return self._recipe.is_online and self._recipe.batch.resample > 0

    def _count_batches(self, record: core.Record) -> int:
        """How many the step after `_step` has taken."""
        size, groups, count = self._recipe.batch.rows, len(record.groups), 0
        while groups > 0 and self._resamples:
            first = (self._step + self._extra_batches + count) % self._batches_per_epoch * size
            groups -= min(size, len(self._data.rows) - first)
            count += 1
        return max(1, count)

    def _train(self) -> None:
        """Generation that runs ahead stops short of each checkpoint and evaluation. So none holds
        samples in flight, and a run that resumes from one is the same as an unbroken run."""
        recipe = self._recipe
        periods = [
            every
            for every in (recipe.checkpoint.every, recipe.eval.every)
            if every and recipe.max_staleness
        ]
        with self._job.progress.bar("training", self._steps, done=self._step) as advance:
            while self._step < self._steps:
                last = min(
                    [self._steps, *(self._step + every - self._step % every for every in periods)]
                )
                self._algorithm.train(
                    range(self._step + 1, last + 1),
                    self._batches(last),
                    self._monitor,
                    lambda record: self._end_step(record, advance),
                )

    def _end_step(self, record: core.Record, advance: Callable[[int], None]) -> None:
        job, algorithm = self._job, self._algorithm
        extra_batches = self._extra_batches + self._count_batches(record) - 1
        own = algorithm.finish_step(
            record, record.step + extra_batches, is_last=record.step == self._steps
        )
        metrics = {"step": record.step, **record.metrics, **own}
        metrics |= {name: int(value) for name, value in metrics.items() if name.endswith(_COUNTS)}
        self._folder.add_step(algorithm.describe_samples(record), metrics)
        self._step, self._extra_batches, self._versions = (
            record.step,
            extra_batches,
            self._read_versions(),
        )
        self._log(self._step, metrics)
        job.progress.show_step(metrics, self._steps)
        for warning in self._health.review(metrics):
            job.progress.warn(warning)
        advance(1)
        if self._is_due(self._recipe.checkpoint.every):
            self._save()
        self._evaluate_if_due()
        if self._timeline:
            self._timeline.flush()

    def _is_due(self, every: int) -> bool:
        return self._step == self._steps or (every > 0 and self._step % every == 0)

    def _save(self) -> None:
        start = self._timeline.trace.now() if self._timeline else 0
        state = State(
            step=self._step,
            updates=self._versions[""],
            data_fingerprint=self._data.fingerprint,
            log_bytes=self._folder.sync_logs(),
            critic_updates=self._versions.get(CRITIC, 0),
            extra_batches=self._extra_batches,
        )
        self._folder.checkpoints.save(state, self._algorithm.learners, self._recipe.checkpoint.keep)
        self._saved_step = self._step
        if self._timeline:
            self._timeline.trace.add("checkpoint", 0, start)

    def _evaluate_if_due(self) -> None:
        is_due = self._step == 0 or self._is_due(self._recipe.eval.every)
        if self._recipe.data.eval and is_due and self._step not in self._folder.evaluations():
            result = self._algorithm.evaluate(self._monitor)
            self._job.progress.show_evaluation(result)
            self._folder.add_evaluation(self._step, result)
            self._log(self._step, {f"eval/{key}": value for key, value in result.items()})
