"""The event loop's end of the router."""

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
from rollmesh.stages import payloads

# Of the inputs of open requests, which are kept for a replay.
_MOST_BYTES = 2**31
_STATUSES = {"refused": 400, "failed": 500, "unavailable": 503, "timed_out": 504}

Tensors = dict[str, torch.Tensor]
# What `payloads.pack` makes of a request's inputs.
Packed = tuple[str, Tensors]


class Event(NamedTuple):
    request: int  # which of the stream's
    kind: str  # start, report, timing or done
    value: Any


class RequestStream:
    """The events of requests that were submitted together. Closing it cancels what is left."""

    def __init__(self, engine_client: "EngineClient") -> None:
        self._engine_client = engine_client
        self.open: dict[int, int] = {}  # indices, by the router's ids
        self.bytes = 0
        # Each value stays text until its turn, which is compact and gives the collector no work.
        self.events: asyncio.Queue[tuple[int, str, str, Tensors]] = asyncio.Queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine_client.close(self)

    @property
    def is_done(self) -> bool:
        return not self.open and self.events.empty()

    async def next(self) -> Event:
        request, kind, text, tensors = await self.events.get()
        await self._engine_client.slicer.pause()
        value = json.loads(text)
        if kind in _STATUSES:
            raise ApiError(_STATUSES[kind], value, code=kind)
        return Event(request, kind, payloads.unpack(value, tensors) if kind == "done" else value)


class EngineClient:
    def __init__(self, service: core.Service, metrics: ServerMetrics) -> None:
        self.metrics = metrics
        self.slicer = TimeSlicer()
        self._service = service
        self._streams: dict[int, RequestStream] = {}
        self._bytes = 0

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._service.fileno(), self._read)

    async def open(self, requests: Sequence[Packed]) -> RequestStream:
        """All are accepted, or none."""
        stream = RequestStream(self)
        try:
            for index, request in enumerate(requests):
                await self.slicer.pause()
                self._submit(stream, index, *request)
        except BaseException:
            self.close(stream)
            raise
        return stream

    def close(self, stream: RequestStream) -> None:
        for number in stream.open:
            self._service.cancel(number)
            del self._streams[number]
        stream.open.clear()
        self._bytes -= stream.bytes
        stream.bytes = 0

    def _submit(self, stream: RequestStream, index: int, text: str, tensors: Tensors) -> None:
        number = self._service.submit(text, tensors) if self._bytes < _MOST_BYTES else None
        if number is None:
            raise ApiError(429, "the server's queue is full. Try again shortly.", code="queue_full")
        size = len(text) + sum(tensor.nbytes for tensor in tensors.values())
        stream.bytes += size
        self._bytes += size
        stream.open[number] = index
        self._streams[number] = stream

    def _read(self) -> None:
        for number, kind, text, tensors in self._service.take_events():
            if kind == "notice":
                print_stderr(json.loads(text))
            elif kind == "timing":
                self.metrics.add_timing(json.loads(text))
            if not (stream := self._streams.get(number)):
                continue
            stream.events.put_nowait((stream.open[number], kind, text, tensors))
            if kind not in ("start", "report", "timing"):
                del stream.open[number], self._streams[number]
