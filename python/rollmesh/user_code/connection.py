"""A connection on which neither sending nor receiving ever blocks the caller."""

import contextlib
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class NonBlockingConnection:
    """Reads and writes a connection on threads, since the other process may be frozen or busy."""

    def __init__(self, connection: Connection, deliver: Callable[[Any], object]) -> None:
        """`deliver` is called on another thread with each message, and at the end with None."""
        self._connection = connection
        self._deliver = deliver
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, daemon=True) for target in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message))

    def close(self) -> None:
        self._outbox.put(b"")  # an empty message stops the writer thread
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._connection.close()

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while (message := self._connection.recv()) is not None:
                    self._deliver(message)
        finally:
            self._deliver(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader thread reports the closed connection
            while message := self._outbox.get():
                self._connection.send_bytes(message)
