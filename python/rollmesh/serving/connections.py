"""Accepts HTTP connections, and closes those whose clients keep the server waiting.

uvicorn has no timeout for headers or for a client that does not read, and it accepts connections
until the process has no file descriptor left.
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
# The keep-alive timeout is longer than HTTP clients usually keep an idle connection, so that a
# client does not send a request on a connection that the server is just closing.
KEEP_ALIVE_SECONDS = 75
_HEADER_SECONDS = 10
# A connection is not evicted for a new one until its client has stalled for this long.
_GRACE_SECONDS = 0.25
_RETRY_SECONDS = 0.02
_EVICTED_AT_ONCE = 16
_TARGET_FILE_LIMIT = 2**16
# These file descriptors are kept free for replacement workers, the weights that they load, and the
# files that a pipeline opens.
_RESERVED_FILES = 128
_WARNING_INTERVAL_SECONDS = 600

_log = logging.getLogger(__name__)


class _Wait(enum.Enum):
    """What the server is waiting for a client to do. Each value is a timeout in seconds."""

    FIRST_HEADERS = _HEADER_SECONDS
    READING = 60
    NEXT_HEADERS = KEEP_ALIVE_SECONDS + _HEADER_SECONDS
    BODY = BODY_SECONDS + 5  # longer than the middleware's timeout, so the client gets a 408


class _RateLimitFilter(logging.Filter):
    """Logs each warning at most once per interval, since clients can cause them at any rate."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if record.created - self._shown_at.get(record.msg, -math.inf) < _WARNING_INTERVAL_SECONDS:
            return False
        self._shown_at[record.msg] = record.created
        return True


def hide_repeated_warnings() -> None:
    for name in (__name__, "uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(_RateLimitFilter())


def raise_file_limit() -> int:
    """Raises the soft limit on open files, and returns how many connections fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _TARGET_FILE_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    free = min(limit, _TARGET_FILE_LIMIT) - psutil.Process().num_fds()
    return max(free - _RESERVED_FILES, free // 2)


@dataclasses.dataclass
class _Activity:
    """What a connection is doing.

    `requests` and `bodies` are counts and not flags, because with HTTP pipelining a request starts
    before the handler of the previous one has returned.
    """

    requests: int = 0
    bodies: int = 0
    has_served: bool = False
    is_write_blocked: bool = False

    def find_wait(self) -> _Wait | None:
        """Returns what the client must do next, or None while the server is the one at work."""
        if self.is_write_blocked:
            return _Wait.READING
        if self.bodies:
            return _Wait.BODY
        if self.requests:
            return None
        return _Wait.NEXT_HEADERS if self.has_served else _Wait.FIRST_HEADERS


class Connection(H11Protocol):
    """An HTTP connection that reports to `Connections` whenever it is waiting for its client.

    The middleware finds it in `scope["state"]["connection"]`, and wraps each request in `serving`
    and `awaiting_body`.
    """

    def __init__(self, owner: "Connections", config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {"connection": self})
        self._owner = owner
        self._activity = _Activity()

    @property
    def is_crowded(self) -> bool:
        """Whether nearly all connections are busy. The rest are kept for /health and /metrics."""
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
        self._owner.set_wait(self, self._activity.find_wait())


class Connections:
    """Keeps at most `limit` connections open, and times out those with stalled clients.

    At the limit, a new connection evicts the waiting connections that are closest to timing out.
    """

    def __init__(self, config: uvicorn.Config, state: ServerState, limit: int) -> None:
        self._config, self._state, self._limit = config, state, limit
        self._open: dict[Connection, _Wait | None] = {}
        # For each kind of wait, the time at which each connection began to wait, oldest first.
        self._waiting = {wait: OrderedDict[Connection, float]() for wait in _Wait}
        self._working: set[Connection] = set()
        self._start_tasks: set[asyncio.Task[None]] = set()

    @property
    def is_crowded(self) -> bool:
        return len(self._working) > self._limit * 7 // 8

    async def accept(self, listener: socket.socket) -> None:
        """Accepts connections from `listener` until this coroutine is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                _log.warning("cannot accept a connection: %s.", error.strerror)
                self._evict()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            while len(self._open) >= self._limit:
                await asyncio.sleep(0 if self._evict() else _RETRY_SECONDS)
            connection = Connection(self, self._config, self._state)
            self._open[connection] = None
            task = loop.create_task(self._start(connection, client))
            self._start_tasks.add(task)
            task.add_done_callback(self._start_tasks.discard)

    def close_overdue(self) -> None:
        now = time.monotonic()
        for wait in _Wait:
            while self._find_oldest(wait) + wait.value < now:
                self._close_oldest(wait)

    def set_wait(self, connection: Connection, wait: _Wait | None) -> None:
        """Records what the connection is waiting for. Repeating a wait does not reset its timer."""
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

    def _evict(self) -> bool:
        """Closes a few stalled connections, and returns whether it closed any.

        Their file descriptors become free after the caller's next `await`.
        """
        latest = time.monotonic() - _GRACE_SECONDS
        for count in range(min(_EVICTED_AT_ONCE, 1 + self._limit // 16)):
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
            self._limit,
        )
        connection = next(iter(self._waiting[wait]))
        self.forget(connection)
        connection.transport.abort()
