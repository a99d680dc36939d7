"""Accepts HTTP connections, and closes those whose clients keep the server waiting.

uvicorn has no time-out for headers or for a client that does not read, and it accepts connections
until the process has no descriptor left.
"""

import asyncio
import contextlib
import dataclasses
import enum
import logging
import math
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Iterator

import psutil
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

BODY_SECONDS = 120
# Longer than clients keep theirs, so that none sends on a connection that is just being closed.
KEEP_ALIVE_SECONDS = 75
_HEADER_SECONDS = 10
# A client has this long for its next bytes before its connection may be closed to make room.
_GRACE_SECONDS = 0.25
_RETRY_SECONDS = 0.02
_EVICTED_AT_ONCE = 16
_WANTED_FILES = 2**16
# For replacement workers, the weights that they load, and the files that a pipeline opens.
_SPARE_FILES = 128
_REPEAT_SECONDS = 600

_log = logging.getLogger(__name__)


class _Wait(enum.Enum):
    """What the server needs from a client. The value is the seconds that it may take."""

    FIRST_HEADERS = _HEADER_SECONDS
    READING = 60
    NEXT_HEADERS = KEEP_ALIVE_SECONDS + _HEADER_SECONDS
    BODY = BODY_SECONDS + 5  # the application answers 408 first


class _NoRepeats(logging.Filter):
    """Shows each warning once in a while, since clients can cause them at any rate."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if record.created - self._shown_at.get(record.msg, -math.inf) < _REPEAT_SECONDS:
            return False
        self._shown_at[record.msg] = record.created
        return True


def hide_repeated_warnings() -> None:
    for name in (__name__, "uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(_NoRepeats())


def claim_descriptors() -> int:
    """Raises the soft limit on open files, and returns how many connections fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _WANTED_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    free = min(limit, _WANTED_FILES) - psutil.Process().num_fds()
    return max(free - _SPARE_FILES, free // 2)


@dataclasses.dataclass
class _Activity:
    """Counts, since a pipelined request begins before the one before it has returned."""

    requests: int = 0
    bodies: int = 0
    has_served: bool = False
    is_write_blocked: bool = False

    def find_wait(self) -> _Wait | None:
        if self.is_write_blocked:
            return _Wait.READING
        if self.bodies:
            return _Wait.BODY
        if self.requests:
            return None
        return _Wait.NEXT_HEADERS if self.has_served else _Wait.FIRST_HEADERS


class Connection(H11Protocol):
    """The application finds it in `scope["state"]["connection"]`, and says what it is doing."""

    def __init__(self, owner: "Connections", config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {"connection": self})
        self._owner = owner
        self._activity = _Activity()

    @property
    def is_crowded(self) -> bool:
        """Whether further requests would leave no connection for a health check."""
        return self._owner.is_crowded

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._activity.requests += 1
        self._activity.has_served = True
        self._update()
        try:
            yield
        finally:
            self._activity.requests -= 1
            self._update()

    @contextlib.contextmanager
    def awaiting_body(self) -> Iterator[None]:
        self._activity.bodies += 1
        self._update()
        try:
            yield
        finally:
            self._activity.bodies -= 1
            self._update()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.forget(self)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._activity.is_write_blocked = True
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._activity.is_write_blocked = False
        self._update()

    def _update(self) -> None:
        self._owner.note_wait(self, self._activity.find_wait())


class Connections:
    """At most `most` are open. A new one replaces those that are nearest to their time-outs."""

    def __init__(self, config: uvicorn.Config, state: ServerState, most: int) -> None:
        self._config, self._state, self._most = config, state, most
        self._open: dict[Connection, _Wait | None] = {}
        # When each began to wait, the oldest first.
        self._waiting = {wait: OrderedDict[Connection, float]() for wait in _Wait}
        self._working: set[Connection] = set()
        self._starters: set[asyncio.Task[None]] = set()

    @property
    def is_crowded(self) -> bool:
        return len(self._working) > self._most * 7 // 8

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                _log.warning("cannot accept a connection: %s.", error.strerror)
                self._make_room()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            while len(self._open) >= self._most:
                await asyncio.sleep(0 if self._make_room() else _RETRY_SECONDS)
            connection = Connection(self, self._config, self._state)
            self._open[connection] = None
            starter = loop.create_task(self._start(connection, client))
            self._starters.add(starter)
            starter.add_done_callback(self._starters.discard)

    def close_overdue(self) -> None:
        now = time.monotonic()
        for wait in _Wait:
            while self._find_oldest(wait) + wait.value < now:
                self._close_oldest(wait)

    def note_wait(self, connection: Connection, wait: _Wait | None) -> None:
        if connection not in self._open or (wait and wait == self._open[connection]):
            return
        self.forget(connection)
        self._open[connection] = wait
        if wait:
            self._waiting[wait][connection] = time.monotonic()
        else:
            self._working.add(connection)

    def forget(self, connection: Connection) -> None:
        self._working.discard(connection)
        if wait := self._open.pop(connection, None):
            del self._waiting[wait][connection]

    async def _start(self, connection: Connection, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
        except OSError:  # the client has left already
            self.forget(connection)
            client.close()

    def _make_room(self) -> bool:
        """Returns whether it has closed any. Their descriptors are free after the next `await`."""
        latest = time.monotonic() - _GRACE_SECONDS
        for count in range(min(_EVICTED_AT_ONCE, 1 + self._most // 16)):
            waits = [wait for wait in _Wait if self._find_oldest(wait) < latest]
            if not waits:
                return count > 0
            self._close_oldest(min(waits, key=lambda wait: self._find_oldest(wait) + wait.value))
        return True

    def _find_oldest(self, wait: _Wait) -> float:
        return next(iter(self._waiting[wait].values()), math.inf)

    def _close_oldest(self, wait: _Wait) -> None:
        _log.warning(
            "closing connections whose clients are silent or too slow. The limit on open files "
            "leaves room for %d at once.",
            self._most,
        )
        connection = next(iter(self._waiting[wait]))
        self.forget(connection)
        connection.transport.abort()
