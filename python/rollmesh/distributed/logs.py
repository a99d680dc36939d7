"""Forwards the workers' output to the controller.

A worker's stdout and stderr are redirected to a socket, so the kernel delivers even the last output
of a process that crashes.
"""

import contextlib
import hmac
import os
import selectors
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.errors import InputError, WorkerError, print_stderr

_PORT_KEY = "log port"
_GREETING_BYTES = 128


class LogFolder(NamedTuple):
    path: Path
    # Appends bytes to the named file. It raises InputError if the run did not create that file.
    append: Callable[[str, bytes], None]


def _greeting(membership: core.Membership, rank: int) -> bytes:
    """Returns the signed header with which a worker's log connection proves its rank."""
    return f"{rank} {membership.sign(f'{rank} logs')}".ljust(_GREETING_BYTES).encode()


def send_output(membership: core.Membership) -> None:
    """Redirects this worker's stdout and stderr to the controller's `LogCollector`."""
    address = membership.members[core.CONTROLLER].address
    try:
        connection = socket.create_connection((address, membership.get(_PORT_KEY)))
    except OSError as error:
        raise WorkerError(
            f"{membership.name(core.CONTROLLER)} cannot be reached at {address}: {error.strerror}. "
            "See rank 0's output, and check that no firewall is in between."
        ) from None
    with connection:
        connection.sendall(_greeting(membership, membership.rank))
        for descriptor in (1, 2):
            os.dup2(connection.fileno(), descriptor)


class LogCollector:
    """Receives the workers' output. Until `start` is called, it stays in the socket buffers."""

    def __init__(self, membership: core.Membership) -> None:
        address = membership.members[core.CONTROLLER].address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self._membership = membership
        self._is_closing = False
        self._thread: threading.Thread | None = None
        self._logs: LogFolder | None = None
        membership.set(_PORT_KEY, self._listener.getsockname()[1])

    @property
    def folder(self) -> Path | None:
        return self._logs.path if self._logs else None

    def start(self, logs: LogFolder | None) -> None:
        """Starts collecting. If `logs` is None, lines go to stderr, prefixed with their rank."""
        self._logs = logs
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        if self._thread:
            self._thread.join(5)
        self._listener.close()

    def _collect(self) -> None:
        greetings: dict[socket.socket, bytes] = {}
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while (events := selector.select(0.1)) or not self._is_closing:
                for key, _ in events:
                    if key.data is None:
                        connection = self._listener.accept()[0]
                        # A host that vanishes would otherwise leave its connections open for good.
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        selector.register(connection, selectors.EVENT_READ, connection)
                        greetings[connection] = b""
                    elif not self._read(key.data, greetings):
                        selector.unregister(key.data)
                        key.data.close()
                        del greetings[key.data]
        for connection in greetings:
            connection.close()

    def _read(self, connection: socket.socket, greetings: dict[socket.socket, bytes]) -> bool:
        """Reads from a connection, and returns False if it has closed or failed to authenticate."""
        greeting = greetings[connection]
        try:
            data = connection.recv(_GREETING_BYTES - len(greeting) or 2**16)
        except OSError:
            return False
        if len(greeting) < _GREETING_BYTES:
            greetings[connection] = greeting = greeting + data
            return bool(data) and (len(greeting) < _GREETING_BYTES or self._is_signed(greeting))
        with contextlib.suppress(OSError):  # a full disk must not block the workers
            # The remainder is the original rank, so a replacement shares its predecessor's log.
            self._write(int(greeting.split()[0]) % (len(self._membership.members) - 1), data)
        return bool(data)

    def _is_signed(self, greeting: bytes) -> bool:
        rank = greeting.partition(b" ")[0]
        return rank.isdigit() and hmac.compare_digest(
            greeting, _greeting(self._membership, int(rank))
        )

    def _write(self, rank: int, data: bytes) -> None:
        if self._logs:
            with contextlib.suppress(InputError, FileExistsError):
                self._logs.append(f"worker-{rank}.log", data)
                return
        for line in filter(None, data.decode(errors="replace").splitlines()):
            print_stderr(f"[worker {rank}] {line}")
