"""The event loop's end of the router."""

import asyncio
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from rollmesh import bundles
from rollmesh.engine import core
from rollmesh.serving.errors import ApiError
from rollmesh.serving.metrics import Metrics

# Of the inputs of open requests, which are kept for a replay.
_MOST_BYTES = 2**31
_STATUSES = {"refused": 400, "failed": 500, "unavailable": 503, "timed_out": 504}


class Event(NamedTuple):
    request: int  # which of the channel's
    kind: str  # start, report, timing or done
    value: Any


class Channel:
    """The events of requests that were submitted together. Closing it cancels what is left."""

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self.open: dict[int, int] = {}  # indices, by the router's ids
        self.bytes = 0
        self.events: asyncio.Queue[Event] = asyncio.Queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._gateway.close(self)

    @property
    def is_done(self) -> bool:
        return not self.open and self.events.empty()

    async def next(self) -> Event:
        event = await self.events.get()
        if event.kind in _STATUSES:
            raise ApiError(_STATUSES[event.kind], event.value, code=event.kind)
        return event


class Gateway:
    def __init__(self, service: core.Service, metrics: Metrics) -> None:
        self.metrics = metrics
        self._service = service
        self._channels: dict[int, Channel] = {}
        self._bytes = 0

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._service.fileno(), self._read)

    def open(self, requests: Sequence[Mapping[str, Any]]) -> Channel:
        """All are accepted, or none."""
        channel = Channel(self)
        for index, (text, tensors) in enumerate([bundles.pack(inputs) for inputs in requests]):
            number = self._service.submit(text, tensors) if self._bytes < _MOST_BYTES else None
            if number is None:
                self.close(channel)
                raise ApiError(
                    429, "the server's queue is full. Try again shortly.", code="queue_full"
                )
            size = len(text) + sum(tensor.nbytes for tensor in tensors.values())
            channel.bytes += size
            self._bytes += size
            channel.open[number] = index
            self._channels[number] = channel
        return channel

    def close(self, channel: Channel) -> None:
        for number in channel.open:
            self._service.cancel(number)
            del self._channels[number]
        channel.open.clear()
        self._bytes -= channel.bytes
        channel.bytes = 0

    def _read(self) -> None:
        for number, kind, text, tensors in self._service.take_events():
            value = json.loads(text)
            if kind == "notice":
                print(value, file=sys.stderr)
            elif kind == "timing":
                self.metrics.add_timing(value)
            if not (channel := self._channels.get(number)):
                continue
            if kind == "done":
                value = bundles.unpack(value, tensors)
            channel.events.put_nowait(Event(channel.open[number], kind, value))
            if kind not in ("start", "report", "timing"):
                del channel.open[number], self._channels[number]
