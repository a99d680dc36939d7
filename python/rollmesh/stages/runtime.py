"""Loads a Python stage on a worker, and runs its loop of batching and stepping requests."""

import dataclasses
import itertools
import json
import traceback
from collections.abc import Callable
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line, print_stderr
from rollmesh.stages import payloads
from rollmesh.stages.pipeline import Pipeline, Request, Stage
from rollmesh.user_code.loading import load_function, users_traceback


@dataclasses.dataclass(frozen=True)
class StageSpec:
    """Tells a worker which stage to run.

    The worker calls `function(*arguments)` to build the whole pipeline, and loads only `stage`.
    """

    function: str
    arguments: list[str]
    stage: str
    batch: int
    dtype: str


def make_pipeline(function: str, arguments: list[str]) -> Pipeline:
    """Calls the function that `function` names, such as `file.py:name`, and checks its result."""
    make = load_function("MODEL", function)
    try:
        pipeline = make(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{function} fails:\n{users_traceback(error)}") from None
    if not isinstance(pipeline, Pipeline) or not pipeline.stages:
        raise InputError(
            f"{function} returns {pipeline!r:.80}. Return a rollmesh.Pipeline with stages."
        )
    for name, stage in pipeline.stages.items():
        if not isinstance(stage, Stage) or not str(name).isidentifier():
            raise InputError(
                f"{function} has {name!r}: {stage!r:.80}. Give each stage a name of one word, and "
                "an instance of a subclass of rollmesh.Stage."
            )
    return pipeline


def open_stage(text: str, device: torch.device) -> Callable[[core.StageRuntime], None]:
    """Loads the stage that `text`, a `StageSpec` as JSON, describes. Returns the stage's loop."""
    spec = StageSpec(**json.loads(text))
    try:
        stage = make_pipeline(spec.function, spec.arguments).stages[spec.stage]
    except InputError as error:  # the server has made this pipeline, so the hosts differ
        raise InputError(
            f"{error}\nEach worker of `{spec.stage}` makes the pipeline itself, so its host needs "
            "the same files and packages as the server's."
        ) from None
    try:
        stage.load(device, getattr(torch, spec.dtype))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"stage `{spec.stage}` does not load:\n{users_traceback(error)}") from None
    return lambda runtime: _StageLoop(stage, spec, device, runtime).run()


@dataclasses.dataclass
class _ActiveRequest:
    assignment: int  # the router's id for this request's stay on this replica
    request: Request
    sent_reports: int  # how many of the request's reports the router already has
    runs_alone: bool = False  # set after its batch has failed, to find the request at fault


class _StageLoop:
    """Takes commands from the router and steps the stage, until `receive` raises an error."""

    def __init__(
        self, stage: Stage, spec: StageSpec, device: torch.device, runtime: core.StageRuntime
    ) -> None:
        self._stage, self._device, self._runtime = stage, device, runtime
        self._name, self._batch = spec.stage, spec.batch
        self._active: dict[int, _ActiveRequest] = {}

    @torch.no_grad()
    def run(self) -> None:
        while True:
            for command in json.loads(self._runtime.receive(bool(self._active))):
                if not command["cancels"]:
                    self._add(command["assignment_id"], command["metadata"], command["reports"])
                elif command["assignment_id"] in self._active:
                    self._end(
                        self._active[command["assignment_id"]], core.ReplicaUpdateKind.cancelled, ""
                    )
            if self._active:
                self._step()

    def _add(self, assignment: int, metadata: dict[str, Any], reports: list[Any]) -> None:
        inputs = payloads.unpack(metadata, self._runtime.take_input(assignment), self._device)
        request = Request(inputs, [value for name, value in reports if name == self._name])
        self._active[assignment] = _ActiveRequest(assignment, request, len(request.reports))

    def _step(self) -> None:
        first, *others = self._active.values()
        batchable = (other for other in others if self._can_join(first, other))
        entries = [first, *itertools.islice(batchable, 0 if first.runs_alone else self._batch - 1)]
        try:
            for entry in entries:
                self._runtime.mark_started(entry.assignment)
            self._stage.step([entry.request for entry in entries])
            for entry in entries:
                self._send(entry)
        except torch.AcceleratorError:
            raise  # this process can no longer use the device, so the whole replica must fail
        except Exception as error:
            self._recover(
                [entry for entry in entries if entry.assignment in self._active],
                error,
                len(entries) > 1,
            )

    def _can_join(self, first: _ActiveRequest, other: _ActiveRequest) -> bool:
        try:
            return not other.runs_alone and self._stage.can_batch(first.request, other.request)
        except Exception:  # `step` will show which request is at fault when each runs alone
            return False

    def _send(self, entry: _ActiveRequest) -> None:
        request = entry.request
        for report in request.reports[entry.sent_reports :]:
            self._runtime.report(entry.assignment, payloads.to_text([self._name, report]))
            entry.sent_reports += 1
        if request.outputs is not None:
            self._runtime.finish(entry.assignment, *payloads.pack(request.outputs))
            del self._active[entry.assignment]

    def _recover(self, entries: list[_ActiveRequest], error: Exception, was_batched: bool) -> None:
        """Handles an error in `step`: retries a batch's requests singly, or ends a lone request."""
        if was_batched:
            for entry in entries:
                self._stage.cancel(entry.request)
                entry.request = Request(
                    entry.request.inputs, entry.request.reports[: entry.sent_reports]
                )
                entry.runs_alone = True
        elif isinstance(error, InputError):
            self._end(entries[0], core.ReplicaUpdateKind.refused, str(error))
        else:
            print_stderr(traceback.format_exc())
            self._end(
                entries[0],
                core.ReplicaUpdateKind.failed,
                f"{type(error).__name__}: {first_line(error)}.",
            )

    def _end(self, entry: _ActiveRequest, outcome: core.ReplicaUpdateKind, reason: str) -> None:
        del self._active[entry.assignment]
        self._stage.cancel(entry.request)
        self._runtime.end(entry.assignment, outcome, reason.encode(errors="replace").decode())
