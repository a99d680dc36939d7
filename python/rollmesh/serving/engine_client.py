"""Submits requests to the C++ engine, and delivers its events to asyncio tasks."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from rollmesh._engine import core
from rollmesh.errors import print_stderr
from rollmesh.serving.errors import ApiError
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.metrics import ServerMetrics
from rollmesh.serving.options import name_flags
from rollmesh.stages import payloads

# The router keeps the inputs of every unfinished request, to replay it if a replica is lost. New
# requests get a 429 once those inputs total this size.
_MAX_INPUT_BYTES = 2**31
# Workers go on generating while the server has no core, so a backlog of events can have any size.
# One iteration of the event loop reads only this many.
_MAX_EVENTS_PER_READ = 256
_ERROR_STATUSES = {"refused": 400, "failed": 500, "unavailable": 503, "timed_out": 504}

Tensors = dict[str, torch.Tensor]
# A request's inputs as JSON text and named tensors, as `payloads.pack` returns them.
Packed = tuple[str, Tensors]


class Event(NamedTuple):
    request: int  # the request's index among those of its stream
    kind: str  # start, report, timing or done
    value: Any


class RequestStream:
    """The events of requests submitted together. Closing it cancels the unfinished requests."""

    def __init__(self, engine_client: "EngineClient") -> None:
        self._engine_client = engine_client
        self.open: dict[int, int] = {}  # the index of each unfinished request, by the router's id
        self.ids: list[int] = []  # of all requests, in order
        self.bytes = 0
        # Values stay JSON text until `next` reads them. Text is compact, and the garbage collector
        # does not have to scan it.
        self.events: asyncio.Queue[tuple[int, str, str, Tensors]] = asyncio.Queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine_client.close(self)

    @property
    def is_done(self) -> bool:
        return not self.open and self.events.empty()

    def fail(self, reason: str) -> None:
        """Cancels the unfinished requests. `next` raises a 400 after the waiting events."""
        self._engine_client.close(self)
        self.events.put_nowait((0, "refused", json.dumps(reason), {}))

    async def next(self) -> Event:
        """Waits for the next event. Raises `ApiError` if that event is a request's failure."""
        request, kind, text, tensors = await self.events.get()
        await self._engine_client.slicer.pause()
        value = json.loads(text)
        if kind in _ERROR_STATUSES:
            raise ApiError(_ERROR_STATUSES[kind], value, code=kind)
        return Event(request, kind, payloads.unpack(value, tensors) if kind == "done" else value)


class EngineClient:
    """The HTTP routes' handle on the engine. Use it only from the event loop's thread."""

    def __init__(
        self, service: core.RouterService | core.GenerationService, metrics: ServerMetrics
    ) -> None:
        self.metrics = metrics
        self.slicer = TimeSlicer()
        self._service = service
        self._streams: dict[int, RequestStream] = {}
        self._bytes = 0

    def listen(self) -> None:
        """Makes the running event loop read the router's events as they arrive."""
        asyncio.get_running_loop().add_reader(self._service.fileno(), self._read)

    def stop_listening(self) -> None:
        asyncio.get_running_loop().remove_reader(self._service.fileno())

    async def open(
        self, requests: Sequence[Packed], stream: RequestStream | None = None
    ) -> RequestStream:
        """Submits the requests, as part of `stream` if that is given. If the queue refuses one,
        cancels the others and raises a 429."""
        stream = stream or RequestStream(self)
        try:
            for index, request in enumerate(requests):
                await self.slicer.pause()
                self._submit(stream, index, *request)
        except BaseException:
            self.close(stream)
            raise
        return stream

    def close(self, stream: RequestStream) -> None:
        for request_id in stream.open:
            self._service.cancel(request_id)
            del self._streams[request_id]
        stream.open.clear()
        self._bytes -= stream.bytes
        stream.bytes = 0

    def _submit(self, stream: RequestStream, index: int, text: str, tensors: Tensors) -> None:
        request_id = self._service.submit(text, tensors) if self._bytes < _MAX_INPUT_BYTES else None
        if request_id is None:
            raise ApiError(429, "the server's queue is full. Try again shortly.", code="queue_full")
        size = len(text) + sum(tensor.nbytes for tensor in tensors.values())
        stream.bytes += size
        self._bytes += size
        stream.ids.append(request_id)
        stream.open[request_id] = index
        self._streams[request_id] = stream

    def _read(self) -> None:
        for request_id, kind, text, tensors in self._service.take_events(_MAX_EVENTS_PER_READ):
            if kind == "notice":
                print_stderr(name_flags(json.loads(text)))
            elif kind == "timing":
                self.metrics.add_timing(json.loads(text))
            if not (stream := self._streams.get(request_id)):
                continue
            stream.events.put_nowait((stream.open[request_id], kind, text, tensors))
            if kind not in ("start", "report", "timing"):
                del stream.open[request_id], self._streams[request_id]
