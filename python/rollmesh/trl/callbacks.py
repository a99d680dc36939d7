"""Follows a Rollmesh run, and calls transformers' callbacks as its Trainer would."""

import collections
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError
from rollmesh.trainer import engine_settings
from rollmesh.trainer.callbacks import Callback, Metrics, RunState
from rollmesh.trainer.checkpoints import find_checkpoint
from rollmesh.trl.completions import log_completions
from rollmesh.trl.configs import BaseConfig, OnlineConfig
from rollmesh.trl.logs import MetricNames
from rollmesh.trl.output_dir import link_checkpoint, unlink_pruned

_STATE_FILE = "trainer_state.json"
# These hooks exist to read or change gradients, which are on the workers.
_UNCALLED_HOOKS = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end")


class Events:
    """The callbacks of one trainer, with the state and the control that they share."""

    def __init__(
        self, args: BaseConfig, callbacks: Iterable[Any], processing_class: object
    ) -> None:
        self.args = args
        is_first = args.process_index == 0
        self.state = TrainerState(is_local_process_zero=is_first, is_world_process_zero=is_first)
        self.control = TrainerControl()
        own = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        # The hooks get no model, optimiser or scheduler, since those are on the workers.
        self.handler = CallbackHandler(own, None, processing_class, None, None)
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        kind = callback if isinstance(callback, type) else type(callback)
        if not issubclass(kind, TrainerCallback):
            raise InputError(
                f"`callbacks` has a {kind.__name__}. Give transformers' TrainerCallbacks."
            )
        for hook in _UNCALLED_HOOKS:
            if getattr(kind, hook) is not getattr(TrainerCallback, hook):
                raise InputError(
                    f"`{kind.__name__}.{hook}` would never be called. Use `on_step_end`."
                )
        self.handler.add_callback(callback)

    def fire(self, hook: str, *extras: object) -> None:
        self.control = getattr(self.handler, hook)(self.args, self.state, self.control, *extras)

    def log(self, logs: dict[str, float]) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.fire("on_log", logs)

    def report_evaluation(self, metrics: dict[str, float]) -> None:
        self.log(metrics)
        self.fire("on_evaluate", metrics)


class RunFollower(Callback):
    """TRL's steps are optimiser updates. If one of Rollmesh's steps makes several, they are all
    reported when it ends, each with that step's metrics."""

    def __init__(self, events: Events, recipe: Recipe, names: MetricNames) -> None:
        self._events = events
        self._recipe = recipe
        self._names = names
        self._unlogged: dict[str, list[float]] = collections.defaultdict(list)
        self.has_begun = self._is_in_step = self._is_in_epoch = self._wants_checkpoint = False
        self.losses: list[float] = []  # of each update in this call of `train`

    def on_train_begin(self, state: RunState) -> None:
        events, recipe = self._events, self._recipe
        args, own, updates = events.args, events.state, recipe.batch.updates_per_step
        self._updates_per_epoch = state.steps_per_epoch * updates
        self._schedule = engine_settings.optimizer_config(
            recipe.optimizer, recipe.optimizer.lr, state.steps, updates
        ).schedule
        own.max_steps = engine_settings.count_updates(recipe.optimizer, state.steps, updates)
        own.num_train_epochs = math.ceil(own.max_steps / self._updates_per_epoch)
        own.train_batch_size = args.per_device_train_batch_size
        own.compute_steps(args, own.max_steps)
        self._rewind(state, min(state.step * updates, own.max_steps))
        if not self.has_begun:  # a run that restarts on new workers begins again
            self.has_begun = True
            events.fire("on_train_begin")
        if args.eval_on_start:
            state.request_evaluation()
        self._pass_on_requests(state)

    def on_step_end(self, state: RunState, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        events, own = self._events, self._events.state
        logs = self._names.of_step(metrics, samples)
        sampled = sum(len(each["prompt_ids"]) + len(each["completion_ids"]) for each in samples)
        own.num_input_tokens_seen += sampled or metrics["trained_tokens"]
        last = min(state.step * self._recipe.batch.updates_per_step, own.max_steps)
        has_logged = False
        while own.global_step < last:
            self._begin_step()
            has_logged |= self._end_step(logs)
            self._pass_on_requests(state, may_begin=False)
        if has_logged and isinstance(events.args, OnlineConfig) and events.args.log_completions:
            log_completions(events.args, own.global_step, samples)
        self._pass_on_requests(state)

    def on_evaluate(self, state: RunState, metrics: Metrics) -> None:
        logs = self._names.of_evaluation(metrics, state.eval_samples)
        self._events.report_evaluation(logs)
        if (
            self._note_best(logs, self._events.state.global_step)
            and self._events.args.save_strategy == "best"
        ):
            self._events.control.should_save = True
        self._pass_on_requests(state)
        self._store_state(state)

    def on_save(self, state: RunState, checkpoint: Path) -> None:
        self._store_state(state)
        self._pass_on_requests(state)

    def on_train_end(self, state: RunState) -> None:
        self._store_state(state)

    def _begin_step(self) -> None:
        if not self._is_in_epoch:
            self._events.fire("on_epoch_begin")
        if not self._is_in_step:
            self._events.fire("on_step_begin")
        self._is_in_epoch = self._is_in_step = True

    def _end_step(self, logs: dict[str, float]) -> bool:
        """Reports one update, and returns whether the callbacks had it logged."""
        events, own = self._events, self._events.state
        own.global_step += 1
        own.epoch = own.global_step / self._updates_per_epoch
        self.losses.append(logs["loss"])
        for key, value in logs.items():
            self._unlogged[key].append(value)
        self._is_in_step = False
        events.fire("on_step_end")
        has_logged = self._log_if_due()
        if own.global_step % self._updates_per_epoch == 0 or events.control.should_training_stop:
            self._is_in_epoch = False
            events.fire("on_epoch_end")
        return self._log_if_due() or has_logged

    def _log_if_due(self) -> bool:
        events, own = self._events, self._events.state
        if not (events.control.should_log and self._unlogged):
            return False
        latest = {
            "grad_norm": self._unlogged["grad_norm"][-1],
            "learning_rate": self._schedule.rate(own.global_step),
            "num_tokens": own.num_input_tokens_seen,
        }
        events.log({key: _mean(values) for key, values in self._unlogged.items()} | latest)
        self._unlogged.clear()
        return True

    def _pass_on_requests(self, state: RunState, *, may_begin: bool = True) -> None:
        """Hands the callbacks' requests to the run. Once it has met them, the next step begins."""
        control = self._events.control
        state.kept_step = find_best_step(self._events.state, self._recipe)
        state.should_evaluate |= control.should_evaluate and bool(self._recipe.data.eval)
        state.should_save |= control.should_save
        state.should_stop |= control.should_training_stop
        self._wants_checkpoint |= control.should_save
        control.should_evaluate = control.should_save = False
        is_idle = not (state.should_evaluate or state.should_save or state.should_stop)
        if may_begin and is_idle and state.step < state.steps:
            self._begin_step()

    def _note_best(self, logs: dict[str, float], step: int) -> bool:
        """Returns whether an evaluation is the best so far, and records it if so."""
        args, own = self._events.args, self._events.state
        if not args.metric_for_best_model:
            return False
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        if name not in logs:
            raise InputError(
                f"`metric_for_best_model` is {name}, but there are only {', '.join(logs)}."
            )
        sign = 1 if args.greater_is_better else -1
        is_best = own.best_metric is None or sign * logs[name] > sign * own.best_metric
        if is_best:
            own.best_metric, own.best_global_step = logs[name], step
        return is_best

    def _store_state(self, state: RunState) -> None:
        """Writes the state beside the run, and names its newest checkpoint as TRL would."""
        own, folder = self._events.state, state.output.parent
        checkpoint = find_checkpoint(state.output, state.step)
        is_best = own.best_global_step == own.global_step
        if checkpoint.exists() and (self._wants_checkpoint or is_best):
            link = link_checkpoint(folder, own.global_step, checkpoint)
            own.best_model_checkpoint = str(link) if is_best else own.best_model_checkpoint
        unlink_pruned(folder)
        own.save_to_json(str(state.output / _STATE_FILE))
        if checkpoint.exists() and self._wants_checkpoint:
            self._wants_checkpoint = False
            self._events.fire("on_save")

    def _rewind(self, state: RunState, global_step: int) -> None:
        """Sets the state to what it was at the step that the run starts from."""
        own, path = self._events.state, state.output / _STATE_FILE
        stored = (
            TrainerState.load_from_json(str(path))
            if global_step and path.exists()
            else TrainerState()
        )
        own.global_step, own.epoch = global_step, global_step / self._updates_per_epoch
        own.log_history = [
            entry
            for entry in stored.log_history
            if entry["step"] <= global_step and "train_runtime" not in entry
        ]
        own.num_input_tokens_seen = int(
            max((each.get("num_tokens", 0) for each in own.log_history), default=0)
        )
        own.best_metric = own.best_global_step = None
        for entry in own.log_history:
            if any(key.startswith("eval_") for key in entry):
                self._note_best(entry, int(entry["step"]))
        is_same_best = stored.best_global_step == own.best_global_step
        own.best_model_checkpoint = stored.best_model_checkpoint if is_same_best else None
        self._unlogged.clear()


def find_best_step(state: TrainerState, recipe: Recipe) -> int | None:
    """Returns the run's step that ends with the best update, whose checkpoint TRL never deletes."""
    best = state.best_global_step
    return None if best is None else math.ceil(best / recipe.batch.updates_per_step)


def _mean(values: list[float]) -> float:
    """Leaves out the NaN of a step in which a reward applied to no sample."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan
