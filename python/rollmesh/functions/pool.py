"""Runs requests in processes that can be killed at a deadline."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe, wait
from typing import Literal

from rollmesh.errors import InputError
from rollmesh.functions.messages import Failure, Request, Result, Signature

_IMPORT_SECONDS = 600
# Quick functions keep to one process: each more costs their imports' time and memory.
_SECONDS_BEFORE_GROWING = 0.5


@dataclass
class Task:
    request: Request
    timeout: float
    submitted: float = field(default_factory=time.monotonic)
    result: Result | None = None


class _Process:
    def __init__(self, kind: str, names: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            # A session of its own keeps Ctrl-C from it, and lets us end what it starts.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "rollmesh.functions.worker",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection.send((os.getpid(), [*sys.path, os.getcwd()], kind, list(names)))
        self.is_ready = False
        self.task: Task | None = None
        self.deadline = time.monotonic() + _IMPORT_SECONDS

    @property
    def is_idle(self) -> bool:
        return self.is_ready and self.task is None

    def start(self, task: Task) -> None:
        self.task = task
        self.deadline = time.monotonic() + task.timeout
        with contextlib.suppress(ConnectionError):  # its death shows when we read
            self.connection.send(task.request)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.connection.close()
        self._process.wait()


class Pool:
    """Has no thread: work advances while `pump` is called."""

    def __init__(self, kind: Literal["reward", "tool"], names: Sequence[str], size: int) -> None:
        self._kind = kind
        self._names = names
        self._size = size
        self._processes = [_Process(kind, names)] if names else []
        self._queue: collections.deque[Task] = collections.deque()
        self._signatures: list[Signature] | None = None if names else []

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    def signatures(self) -> list[Signature]:
        """Waits for the functions to be imported."""
        while self._signatures is None:
            self.pump(1)
        return self._signatures

    def submit(self, task: Task) -> None:
        self._queue.append(task)
        self._dispatch()

    def pump(self, seconds: float) -> None:
        """Waits at most that long for something to happen."""
        readable = wait([process.connection for process in self._processes], seconds)
        for process in list(self._processes):
            if process.connection in readable:
                self._read(process)
            elif not process.is_idle and time.monotonic() > process.deadline:
                timeout = process.task.timeout if process.task else _IMPORT_SECONDS
                self._lose(process, f"took over {timeout:g} s, and was ended")
        self._dispatch()

    def _dispatch(self) -> None:
        for process in self._processes:
            if self._queue and process.is_idle:
                process.start(self._queue.popleft())
        starting = sum(not process.is_ready for process in self._processes)
        if len(self._queue) <= starting or len(self._processes) == self._size:
            return
        waited = time.monotonic() - self._queue[0].submitted
        if not self._processes or waited > _SECONDS_BEFORE_GROWING:
            self._processes.append(_Process(self._kind, self._names))

    def _read(self, process: _Process) -> None:
        try:
            message = process.connection.recv()
        except (EOFError, OSError):
            self._lose(process, "ended its process")
            return
        if process.task:
            process.task.result, process.task = message, None
        elif isinstance(message, Failure):
            raise InputError(message.text)
        else:
            process.is_ready = True
            self._signatures = message

    def _lose(self, process: _Process, cause: str) -> None:
        self._processes.remove(process)
        process.kill()
        if process.task:
            process.task.result = Failure(f"{cause}.")
        elif not process.is_ready:
            raise InputError(
                f"importing {self._kind} {', '.join(self._names)} {cause}. Mend the file."
            )
