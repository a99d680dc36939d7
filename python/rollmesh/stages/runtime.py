"""A Python stage, as a worker hosts it."""

import dataclasses
import itertools
import json
import traceback
from collections.abc import Callable
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line, tell
from rollmesh.stages import payloads
from rollmesh.stages.pipeline import Pipeline, Request, Stage
from rollmesh.user_code.loading import load_function, users_traceback


@dataclasses.dataclass(frozen=True)
class Description:
    """How a worker finds its stage. It makes the whole pipeline, and loads that one."""

    function: str
    arguments: list[str]
    stage: str
    batch: int
    dtype: str


def make_pipeline(function: str, arguments: list[str]) -> Pipeline:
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


def open_stage(text: str, device: torch.device) -> Callable[[core.Station], None]:
    description = Description(**json.loads(text))
    stage = make_pipeline(description.function, description.arguments).stages[description.stage]
    try:
        stage.load(device, getattr(torch, description.dtype))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"stage `{description.stage}` does not load:\n{users_traceback(error)}"
        ) from None
    return lambda station: _Loop(stage, description, device, station).run()


@dataclasses.dataclass
class _Visit:
    number: int
    request: Request
    sent: int  # of its reports
    is_alone: bool = False


class _Loop:
    def __init__(
        self, stage: Stage, description: Description, device: torch.device, station: core.Station
    ) -> None:
        self._stage, self._device, self._station = stage, device, station
        self._name, self._batch = description.stage, description.batch
        self._visits: dict[int, _Visit] = {}

    @torch.no_grad()
    def run(self) -> None:
        while True:
            for order in json.loads(self._station.receive(bool(self._visits))):
                if not order["cancels"]:
                    self._add(order["visit"], order["metadata"], order["reports"])
                elif order["visit"] in self._visits:
                    self._end(self._visits[order["visit"]], core.Ending.cancelled, "")
            if self._visits:
                self._step()

    def _add(self, number: int, metadata: dict[str, Any], reports: list[Any]) -> None:
        inputs = payloads.unpack(metadata, self._station.take(number), self._device)
        request = Request(inputs, [value for name, value in reports if name == self._name])
        self._visits[number] = _Visit(number, request, len(request.reports))

    def _step(self) -> None:
        first, *others = self._visits.values()
        company = (other for other in others if self._can_join(first, other))
        visits = [first, *itertools.islice(company, 0 if first.is_alone else self._batch - 1)]
        try:
            for visit in visits:
                self._station.begin(visit.number)
            self._stage.step([visit.request for visit in visits])
            for visit in visits:
                self._send(visit)
        except torch.AcceleratorError:
            raise  # the device is of no more use to this process
        except Exception as error:
            self._recover(
                [visit for visit in visits if visit.number in self._visits], error, len(visits) > 1
            )

    def _can_join(self, first: _Visit, other: _Visit) -> bool:
        try:
            return not other.is_alone and self._stage.can_batch(first.request, other.request)
        except Exception:  # whose fault it is shows when each is alone
            return False

    def _send(self, visit: _Visit) -> None:
        request = visit.request
        for report in request.reports[visit.sent :]:
            self._station.report(visit.number, payloads.to_text([self._name, report]))
            visit.sent += 1
        if request.outputs is not None:
            self._station.finish(visit.number, *payloads.pack(request.outputs))
            del self._visits[visit.number]

    def _recover(self, visits: list[_Visit], error: Exception, had_company: bool) -> None:
        if had_company:
            for visit in visits:
                self._stage.cancel(visit.request)
                visit.request = Request(visit.request.inputs, visit.request.reports[: visit.sent])
                visit.is_alone = True
        elif isinstance(error, InputError):
            self._end(visits[0], core.Ending.refused, str(error))
        else:
            tell(traceback.format_exc())
            self._end(
                visits[0], core.Ending.failed, f"{type(error).__name__}: {first_line(error)}."
            )

    def _end(self, visit: _Visit, ending: core.Ending, reason: str) -> None:
        del self._visits[visit.number]
        self._stage.cancel(visit.request)
        self._station.end(visit.number, ending, reason.encode(errors="replace").decode())
