"""A training run from start to end: resuming, logging, saving and evaluating between steps."""

import contextlib
import itertools
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.distributed.launch import Workers
from rollmesh.errors import InputError, RewardError
from rollmesh.system import run_files
from rollmesh.trainer import stale_weights
from rollmesh.trainer.algorithms.base import CRITIC, Algorithm, Batches
from rollmesh.trainer.algorithms.factory import open_algorithm
from rollmesh.trainer.best_step import EvaluationRanking, UnknownMetricError
from rollmesh.trainer.callbacks import Callback, CallbackList, RunState
from rollmesh.trainer.checkpoints import CheckpointState
from rollmesh.trainer.console import ConsoleLogger
from rollmesh.trainer.health import HealthMonitor
from rollmesh.trainer.loggers import TraceWriter, check_loggers, open_loggers
from rollmesh.trainer.reward_outage import RewardOutage
from rollmesh.trainer.run_folder import RunFolder
from rollmesh.trainer.run_timer import RunTimer
from rollmesh.trainer.sampler_moves import SamplerMover
from rollmesh.trainer.signals import StopRequested, check_workers, deferred_signals

_COUNTS = ("skipped_updates", "trained_tokens", "unscored_samples", "spare_groups", "_episodes")
_SAMPLER = "sampler"


class _StoppedEarlyError(Exception):
    """Leaves the engine's loop once a callback has asked to stop or has raised, or `eval.patience`
    has run out."""


def run_training(
    recipe: Recipe,
    workers: Workers,
    callbacks: Sequence[Callback] = (),
    *,
    is_restart: bool = False,
    started: float | None = None,
    saves: bool = True,
) -> dict[str, Any]:
    """Starts or resumes a run on `workers`, and returns the result of `Trainer.train`.

    `is_restart` is true if this process has already started the run once, and lost its workers.
    `started` is the `time.monotonic()` before the workers were started. Without `saves`, the run
    writes no checkpoint and no model, as suits one that only measures.
    """
    started = started or time.monotonic()
    if recipe.is_online and recipe.sampling.temperature == 0:
        raise InputError(
            "`sampling.temperature` is 0, so a group's samples would all be the same and nothing "
            "would be learnt. Raise it; `eval.temperature: 0` makes evaluation alone greedy."
        )
    for key in ("every", "best"):
        if getattr(recipe.eval, key) and not recipe.data.eval:
            raise InputError(
                f"`eval.{key}` is set, but `data.eval` is not. Give it the held-out rows."
            )
    check_loggers(recipe)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(RunFolder(recipe))
        workers.collect_logs(folder.worker_logs)
        earlier = folder.read_earlier_choices(workers.pool.size)
        algorithm = stack.enter_context(
            open_algorithm(recipe, workers.pool, trains=True, earlier=earlier)
        )
        timer = RunTimer(algorithm, started)
        return _TrainingLoop(
            algorithm, folder, timer, callbacks, stack, is_restart=is_restart, saves=saves
        ).run()


class _TrainingLoop:
    def __init__(
        self,
        algorithm: Algorithm[Any],
        folder: RunFolder,
        timer: RunTimer,
        callbacks: Sequence[Callback],
        stack: contextlib.ExitStack,
        *,
        is_restart: bool,
        saves: bool,
    ) -> None:
        self._algorithm = algorithm
        self._job = job = algorithm.job
        self._recipe = recipe = algorithm.recipe
        self._data = algorithm.data["train"]
        self._folder = folder
        self._timer = timer
        self._saves = saves
        self._batches_per_epoch = self._data.count_batches(recipe.batch.rows)
        self._steps, rows_per_step = timer.shape.steps, timer.shape.rows
        health = HealthMonitor(
            job.dtype, rows_per_step * recipe.batch.samples, self._steps, is_exact=job.is_exact
        )
        self._outage = RewardOutage(rows_per_step)
        # The step of the previous checkpoint, which is not pruned as long as the newest one may
        # include the start of a reward outage.
        self._fallback_step: int | None = None

        newest = folder.checkpoints.find_newest(job.pool, job.progress.warn)
        checkpoint, state = newest or (None, CheckpointState(0, 0, self._data.fingerprint))
        if state.step > self._steps:
            raise InputError(
                f"{folder.path} is at step {state.step}, past this run's {self._steps}. Raise "
                "`steps`, or choose another `output`."
            )
        self._step = self._saved_step = state.step
        self._pause_step = state.step  # the next step at which a stale sampler is at rest
        self._extra_batches = state.extra_batches
        folder.begin(algorithm, state, self._steps, timer.describe(), is_restart=is_restart)
        preparing = time.monotonic()
        algorithm.prepare(folder.files, self._batches(self._steps), lambda: check_workers(job.pool))
        scoring_seconds = time.monotonic() - preparing if recipe.algorithm == "dpo" else 0
        algorithm.load(self._steps, checkpoint, state)
        if checkpoint and algorithm.stale_sampler and state.sampler_updates is not None:
            stale_weights.load(algorithm.stale_sampler, checkpoint, state.sampler_updates)
        for path in folder.checkpoints.set_damaged_aside():
            job.progress.say(f"the damaged checkpoint is now {path}, and yours to delete.")
        folder.rewind(state.step)
        self._versions = self._read_versions()  # the weights' versions at the end of `_step`
        self._ranking = EvaluationRanking(recipe.eval, folder.evaluations())
        if checkpoint:
            job.progress.say(f"resuming from step {state.step} of {self._steps}")
        if checkpoint and state.step == self._steps:
            job.progress.say(
                f"{folder.path} has all its steps, so nothing more is trained. To train, raise "
                "`steps` or choose another `output`."
            )

        loggers = stack.enter_context(open_loggers(recipe, state.step))
        self._mover = SamplerMover(algorithm, folder, timer)
        timer.begin(state.step, folder.files, scoring_seconds)
        if saves and state.step < self._steps:
            timer.announce()
        self._callbacks = CallbackList(
            [*loggers, ConsoleLogger(job.progress, health), *callbacks],
            RunState(
                folder.path, state.step, self._steps, self._find_best(), self._batches_per_epoch
            ),
        )
        self._callbacks.state.seconds_left = timer.seconds_left
        self._timeline = None
        if recipe.trace and folder.write_unless_edited(run_files.TRACE, ""):
            self._timeline = TraceWriter(folder.files, job.pool)
            stack.callback(self._timeline.close)
        self._check_signals = stack.enter_context(deferred_signals(job.pool))

    def run(self) -> dict[str, Any]:
        folder, callbacks = self._folder, self._callbacks
        self._train_until_stopped()
        callbacks.raise_error()
        result: dict[str, Any] = {"steps": self._step}
        if self._step < self._steps:
            result["stopped_early"] = True
        model_step = self._find_best() or self._step
        if self._recipe.eval.best:
            result["best_step"] = model_step
        # A model is saved only beside a checkpoint of the same step, so that the run can resume.
        if 0 < self._step == self._saved_step:
            with self._timer.timing("finish"):
                self._write_results(model_step)
                folder.record_end(self._step)
                folder.write_report()
            result |= {name: str(folder.path / name) for name in folder.results}
        else:
            folder.write_report()
        self._update_plan()

        evaluations = folder.evaluations()
        main_metric = self._algorithm.main_metric
        for when, step in (("before", 0), ("after", model_step)):
            if step in evaluations:
                result[f"eval_{main_metric}_{when}"] = evaluations[step][main_metric]
        callbacks.notify(lambda each, state: each.on_train_end(state))
        callbacks.raise_error()
        return result

    def _train_until_stopped(self) -> None:
        """Returns after the last step, or after a callback has stopped the run."""
        try:
            self._callbacks.notify(lambda each, state: each.on_train_begin(state))
            if not self._callbacks.error:  # which may have kept it from setting `kept_step`
                self._prune()
            self._evaluate_if_due()
            self._stop_if_due()
            if self._step < self._steps:
                self._train()
        except _StoppedEarlyError:
            self._save_on_stop(has_reward_failed=False)
            if self._step == self._saved_step:
                self._evaluate_if_due(is_end=True)
        except (StopRequested, RewardError, UnknownMetricError) as error:
            # These errors leave the weights intact, unlike a failure in the engine, so save them.
            self._save_on_stop(has_reward_failed=isinstance(error, RewardError))
            raise
        except OSError:
            self._say_saved()
            raise

    def _stop_if_due(self) -> None:
        is_unfinished, settings = self._step < self._steps, self._recipe.eval
        if is_unfinished and self._ranking.is_out_of_patience:
            self._job.progress.say(
                f"stopping, since the held-out {settings.best} has not improved for "
                f"{settings.patience} evaluations."
            )
            raise _StoppedEarlyError
        if (is_unfinished and self._callbacks.state.should_stop) or self._callbacks.error:
            raise _StoppedEarlyError

    def _write_results(self, step: int) -> None:
        """Writes the model of `step`, which is the last step or the best."""
        folder, policy = self._folder, self._algorithm.policy
        self._prune()
        if step != self._step and not folder.has_results(step):
            if step not in folder.checkpoints.list_steps():
                raise InputError(
                    f"`save_dtype` has changed, but the checkpoint of the best step, {step}, is "
                    "gone. Undo that, and convert the model with `rollmesh export --dtype`."
                )
            path, state = folder.checkpoints.read(step, self._job.pool)
            self._job.progress.say(f"the model is that of step {step}, which was best.")
            policy.resume(path, state.updates)
        savers = {
            run_files.MODEL: lambda path: policy.save_model(path, self._recipe.save_dtype),
            run_files.ADAPTER: policy.save_adapters,
        }
        try:
            folder.write_results(self._job, step, savers)
        except OSError:
            self._say_saved()
            raise
        if run_files.MODEL not in folder.results:
            self._job.progress.say(
                f"the trained adapter is in {folder.path / run_files.ADAPTER}. Its base is "
                "quantised, so the run saves no merged model. To write one in float: "
                f"rollmesh export {shlex.quote(str(folder.path))} FOLDER"
            )

    def _find_best(self, *unsaved: int) -> int | None:
        """Returns the best step whose weights still exist, in a checkpoint or in the results."""
        steps = {*self._folder.checkpoints.list_steps(), self._folder.model_step, *unsaved}
        return self._ranking.find_best(steps)

    def _prune(self) -> None:
        kept = self._find_best(), self._callbacks.state.kept_step
        self._folder.checkpoints.prune(self._recipe.checkpoint.keep, *kept)

    def _save_on_stop(self, *, has_reward_failed: bool) -> None:
        """Saves the last finished step, unless it was trained during a reward outage or the weights
        have already moved on from it."""
        try:
            if self._outage.is_on or (has_reward_failed and self._outage.failed_rows):
                self._discard_outage_checkpoint()
            elif self._step > self._saved_step and self._read_versions() == self._versions:
                self._save()
        finally:
            self._say_saved()
        if self._saved_step:
            self._folder.write_report()

    def _say_saved(self) -> None:
        if self._saved_step:
            text = (
                f"step {self._saved_step} is saved. Training again with `output` set to "
                f"{self._folder.path} goes on from there."
            )
        else:
            text = "no step is saved. Training again starts from the beginning."
        self._job.progress.say(text)

    def _read_versions(self) -> dict[str, int]:
        versions = {
            name: each.engine_model.version for name, each in self._algorithm.trainables.items()
        }
        sampler = self._algorithm.stale_sampler
        return versions | ({_SAMPLER: sampler.version} if sampler else {})

    def _make_hooks(self, check: Callable[[], None]) -> core.ExecutionHooks:
        return core.ExecutionHooks(check, self._timeline.trace if self._timeline else None)

    def _batches(self, last_step: int) -> Batches[Any]:
        """Returns the batches after the last finished step, up to `last_step`. With resampling they
        never end, since a step may take several."""
        recipe = self._recipe
        done = self._step + self._extra_batches
        first_epoch, skipped = divmod(done, self._batches_per_epoch)
        batches = itertools.chain.from_iterable(
            self._data.epoch(epoch, recipe.batch.rows, recipe.seed)
            for epoch in itertools.count(first_epoch)
        )
        end = None if self._resamples else skipped + last_step - self._step
        return enumerate(itertools.islice(batches, skipped, end), done + 1)

    @property
    def _resamples(self) -> bool:
        return self._recipe.is_online and self._recipe.batch.resample > 0

    def _count_batches(self, record: core.StepRecord) -> int:
        """Returns how many batches the step that has just ended has used."""
        size, groups, count = self._recipe.batch.rows, len(record.groups), 0
        while groups > 0 and self._resamples:
            first = (self._step + self._extra_batches + count) % self._batches_per_epoch * size
            groups -= min(size, len(self._data.rows) - first)
            count += 1
        return max(1, count)

    def _train(self) -> None:
        """Runs the remaining steps.

        With a stale sampler, generation does not run ahead past a checkpoint or an evaluation, so
        no samples are in flight at either. The sampler keeps its older weights meanwhile, so
        results do not depend on `checkpoint.every` or `eval.every`.
        """
        recipe, is_stale = self._recipe, bool(self._algorithm.stale_sampler)
        # With a stale sampler, a checkpoint needs the sampler's weights as they were at the end of
        # a step, and the next step overwrites them. So signals are checked only between steps.
        hooks = self._make_hooks((lambda: None) if is_stale else self._check_signals)
        periods = [
            every for every in (recipe.checkpoint.every, recipe.eval.every) if every and is_stale
        ]
        timer, mover = self._timer, self._mover
        timer.wrap_up()

        def seconds_left() -> float:
            if self._saves:
                return timer.seconds_left
            return (self._steps - self._step) * timer.forecast.step_seconds

        with self._job.progress.bar("training", self._steps, self._step, seconds_left) as advance:
            while self._step < self._steps:
                self._pause_step = min(
                    [self._steps, *(self._step + every - self._step % every for every in periods)]
                )
                review = mover.find_next_review(self._step)
                last = min(self._pause_step, review or self._steps)
                self._algorithm.train(
                    range(self._step + 1, last + 1),
                    self._batches(last),
                    hooks,
                    lambda record: self._end_step(record, advance),
                )
                if self._step == review and self._step < self._steps:
                    mover.review(self._step)

    def _end_step(self, record: core.StepRecord, advance: Callable[[int], None]) -> None:
        algorithm = self._algorithm
        extra_batches = self._extra_batches + self._count_batches(record) - 1
        own = algorithm.finish_step(
            record, record.step + extra_batches, is_last=record.step == self._steps
        )
        epoch = (record.step + extra_batches) / self._batches_per_epoch
        metrics = {"step": record.step, **own, "epoch": epoch}
        metrics |= {name: int(value) for name, value in metrics.items() if name.endswith(_COUNTS)}
        samples = list(algorithm.describe_samples(record))
        self._folder.add_step(samples, metrics)
        self._step, self._extra_batches, self._versions = (
            record.step,
            extra_batches,
            self._read_versions(),
        )
        timer, state = self._timer, self._callbacks.state
        timer.end_step(record, metrics)
        advance(1)
        state.step, state.seconds_left = self._step, timer.seconds_left
        self._callbacks.notify(lambda each, state: each.on_step_end(state, dict(metrics), samples))
        if timer.has_just_settled and self._step < self._steps and self._saves:
            timer.announce()
            self._mover.advise(self._step)
            self._update_plan()
        if self._recipe.has_rewards:
            self._outage.review(record, metrics)
        if self._outage.is_on:
            self._handle_outage()
        elif self._is_due(self._recipe.checkpoint.every) or self._step == self._steps:
            self._save()
        elif not self._outage.failed_rows:
            self._prune_if_deferred()
        self._evaluate_if_due()
        if self._take_request("should_save") and self._saved_step < self._step:
            self._save()
        timer.wrap_up()
        if self._timeline:
            self._timeline.flush()
        if algorithm.stale_sampler and self._step < self._steps:
            self._check_signals()
        self._stop_if_due()

    def _handle_outage(self) -> None:
        self._discard_outage_checkpoint()
        if self._step == self._steps:
            raise RewardError(
                f"there was no reward for any of the last {self._outage.failed_rows} rows, from "
                f"step {self._outage.first_step} on. Mend it, or have it return None for rows that "
                "it cannot score, and repeat the command."
            )

    def _is_due(self, every: int) -> bool:
        return every > 0 and self._step > 0 and self._step % every == 0

    def _take_request(self, name: str) -> bool:
        """Returns and clears a callback's request. With a stale sampler, a request waits for a step
        at which no samples are in flight."""
        state = self._callbacks.state
        is_at_rest = not self._algorithm.stale_sampler or self._step == self._pause_step
        is_requested = bool(getattr(state, name)) and is_at_rest and not self._outage.is_on
        if is_requested:
            setattr(state, name, False)
        return is_requested

    def _update_plan(self) -> None:
        self._folder.update_plan(self._job, self._timer.describe())

    def _save(self) -> None:
        if not self._saves:
            return
        start = self._timeline.trace.now() if self._timeline else 0
        saved = CheckpointState(
            step=self._step,
            updates=self._versions[""],
            data_fingerprint=self._data.fingerprint,
            critic_updates=self._versions.get(CRITIC, 0),
            extra_batches=self._extra_batches,
            sampler_updates=self._versions.get(_SAMPLER),
            swapped_rows=dict(self._algorithm.swapped_rows),
        )
        with self._timer.timing("checkpoint"):
            self._prune_if_deferred()
            self._folder.checkpoints.save(saved, self._fill_checkpoint)
            self._fallback_step, self._saved_step = self._saved_step, self._step
            if not self._outage.failed_rows:
                self._prune_if_deferred()
        self._update_plan()
        if self._timeline:
            self._timeline.trace.add("checkpoint", 0, start)  # lane 0 is the controller's
        path = self._folder.checkpoints.path(self._step)
        self._callbacks.notify(lambda each, state: each.on_save(state, path))

    def _fill_checkpoint(self, folder: Path) -> None:
        for name, trainable in self._algorithm.trainables.items():
            (folder / name).mkdir(exist_ok=True)
            trainable.save_state(folder / name)
        if sampler := self._algorithm.stale_sampler:
            stale_weights.save(sampler, folder)

    def _prune_if_deferred(self) -> None:
        if self._fallback_step is not None:
            self._fallback_step = None
            self._prune()

    def _discard_outage_checkpoint(self) -> None:
        if self._fallback_step is not None and self._saved_step >= self._outage.first_step:
            self._folder.checkpoints.discard(self._saved_step)
            self._saved_step, self._fallback_step = self._fallback_step, None

    def _evaluate_if_due(self, *, is_end: bool = False) -> None:
        settings = self._recipe.eval
        is_end = is_end or self._step in (0, self._steps)
        is_requested = self._take_request("should_evaluate")
        is_due = is_requested or self._is_due(settings.every) or (is_end and settings.at_ends)
        if not self._recipe.data.eval or not is_due or self._step in self._folder.evaluations():
            return
        if self._callbacks.error:  # the run is about to end, and evaluates when it resumes
            return
        sampler = self._algorithm.stale_sampler if self._step else None
        with self._timer.timing("evaluation"), stale_weights.preserved(sampler, self._folder.files):
            result = self._algorithm.evaluate(self._make_hooks(self._check_signals))
        metrics, state = result.metrics, self._callbacks.state
        if metrics.get("failed_rewards") and metrics["unscored_samples"] == metrics["samples"]:
            raise RewardError(
                f"the reward has failed for every held-out row at step {self._step}. Mend it, and "
                "repeat the command."
            )
        self._ranking.add(self._step, metrics)
        self._folder.add_evaluation(self._step, result)
        if self._find_best(self._step) == self._step > self._saved_step and not self._outage.is_on:
            self._save()
        state.best_step, state.eval_samples = self._find_best(), result.samples
        self._callbacks.notify(lambda each, state: each.on_evaluate(state, dict(metrics)))
