"""The hooks through which a program, the loggers and the progress display follow a run."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError

Metrics = dict[str, Any]


@dataclasses.dataclass
class RunState:
    """How far a run has come. Every hook of a `Callback` receives it."""

    output: Path
    """The run's folder."""
    step: int
    """The number of steps that are done."""
    steps: int
    """The number of steps in the whole run."""
    best_step: int | None = None
    """The step of the best checkpoint so far, if the run has `eval.best`."""
    steps_per_epoch: int = 0
    """The number of batches in one pass over the training rows."""
    eval_samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The completions of the latest evaluation, as in eval_samples.jsonl."""
    kept_step: int | None = None
    """A callback may set it to a step whose checkpoint is kept besides `checkpoint.keep`."""
    should_stop: bool = False
    should_evaluate: bool = False
    should_save: bool = False
    seconds_left: float | None = None
    """The forecast time from the end of `step` to the end of the run."""

    def request_evaluation(self) -> None:
        """Evaluates at the step that has just ended."""
        self.should_evaluate = True

    def request_checkpoint(self) -> None:
        """Saves a checkpoint of the step that has just ended."""
        self.should_save = True

    def request_stop(self) -> None:
        """Ends the run before its next step, with a checkpoint and a saved model."""
        self.should_stop = True


class Callback:
    """Subclass it, and override the hooks that you need. They run in your own process.

    If a hook raises, the run saves a checkpoint, and then `Trainer.train` raises that exception.
    """

    def on_train_begin(self, state: RunState) -> None:
        """Called before the first step, and again if the run restarts on new workers.

        `state.step` is the step that the run resumes from, or 0.
        """

    def on_step_end(self, state: RunState, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        """Receives what the step has added to metrics.jsonl and to samples.jsonl."""

    def on_evaluate(self, state: RunState, metrics: Metrics) -> None:
        """Receives the result of an evaluation on the held-out rows."""

    def on_save(self, state: RunState, checkpoint: Path) -> None:
        """Receives the folder of a checkpoint that has just been written."""

    def on_train_end(self, state: RunState) -> None:
        """Called once the model is saved, after the last step or after a requested stop."""


def check_hooks(callback: Callback) -> None:
    """Refuses a hook that would never be called, or that would fail only after a step."""
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        if not name.startswith("on_") or not callable(method := getattr(callback, name)):
            continue
        label = f"Trainer: `{type(callback).__name__}.{name}`"
        if name not in hooks:
            raise InputError(
                f"{label} would never be called. Rename it. The hooks are {', '.join(hooks)}."
            )
        _, *expected = inspect.signature(getattr(Callback, name)).parameters
        signature = inspect.signature(method)
        # The hooks of transformers' TrainerCallback take `args, state, control`.
        is_for_transformers = "control" in signature.parameters
        if is_for_transformers or not _accepts(signature, expected):
            raise InputError(f"{label} must take the arguments ({', '.join(expected)}).")


def _accepts(signature: inspect.Signature, arguments: Sequence[object]) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


class CallbackList:
    """Calls each callback in turn. It holds back an exception until the run can be saved."""

    def __init__(self, callbacks: Sequence[Callback], state: RunState) -> None:
        self.state = state
        self.error: BaseException | None = None  # the first that a hook has raised
        self._callbacks = callbacks

    def notify(self, call_hook: Callable[[Callback, RunState], object]) -> None:
        for callback in self._callbacks:
            try:
                call_hook(callback, self.state)
            except (Exception, SystemExit) as error:
                self.error = self.error or error

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error
