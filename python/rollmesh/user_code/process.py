"""The pool's handle on one of its processes, and the tasks that the process has been given."""

import collections
import itertools
import time
from collections.abc import Callable
from typing import Any

from rollmesh.user_code.child_process import (
    FROZEN_SECONDS,
    IMPORT_SECONDS,
    end_process,
    start_process,
    terminate,
)
from rollmesh.user_code.connection import NonBlockingConnection
from rollmesh.user_code.pool import PoolTask
from rollmesh.user_code.protocol import (
    Envelope,
    EpisodeRequest,
    Failure,
    Interrupted,
    ProcessSetup,
    Result,
)


class PoolProcess:
    """One process of a pool. It runs rewards and tools one at a time, but episodes concurrently."""

    def __init__(
        self, setup: ProcessSetup, deliver: Callable[["PoolProcess", Any], object]
    ) -> None:
        self.setup = setup
        self.is_ready = False
        # A retired process takes no new episodes, and is killed after its last.
        self.is_retired = False
        self.episodes: set[int] = set()
        self._hosts_episodes = setup.kind == "environment"
        self._waiting: collections.deque[PoolTask] = collections.deque()
        self._running: dict[int, PoolTask] = {}
        self._numbers = itertools.count()
        self._last_heard = time.monotonic()
        self._process, ours = start_process()
        self._connection = NonBlockingConnection(ours, lambda message: deliver(self, message))
        self._connection.send(setup)

    @property
    def has_room(self) -> bool:
        return self.is_ready and (self._hosts_episodes or not self._running)

    @property
    def is_unused(self) -> bool:
        return not (self.episodes or self._running)

    def assign(self, task: PoolTask) -> None:
        if isinstance(request := task.request, EpisodeRequest):
            edit = self.episodes.discard if request.method == "close" else self.episodes.add
            edit(request.episode)
        self._waiting.append(task)
        self._start_waiting()

    def finish(self, number: int, result: Result) -> None:
        self._last_heard = time.monotonic()
        self._running.pop(number).result = result
        self.is_retired |= isinstance(result, Failure) and result.is_still_running
        self._start_waiting()

    def find_overrun(self) -> float | None:
        """Returns the time limit that the process has exceeded, or None."""
        now = time.monotonic()
        if not self.is_ready:
            return IMPORT_SECONDS if now > self._last_heard + IMPORT_SECONDS else None
        if self._hosts_episodes:
            now -= FROZEN_SECONDS
            if now < self._last_heard:
                return None
        return next((task.timeout for task in self._running.values() if now > task.deadline), None)

    def abandon_tasks(self, failure: Failure) -> None:
        """Ends the tasks of a lost process. A task gets `failure` only if it was running alone, and
        the others are marked as interrupted."""
        for task in self._running.values():
            task.result = failure if len(self._running) == 1 else Interrupted(was_running=True)
        for task in self._waiting:
            task.result = Interrupted(was_running=False)

    def ask_to_exit(self) -> None:
        """Asks for a normal exit, which closes episodes and runs exit handlers. A busy process is
        terminated."""
        if self.has_room:
            self._connection.send(None)
        else:
            terminate(self._process)

    def kill(self, grace: float = 0) -> None:
        end_process(self._process, grace)
        self._connection.close()

    def _start_waiting(self) -> None:
        while self._waiting:
            first = next(iter(self._running.values()), None)
            if first and (first.runs_alone or self._waiting[0].runs_alone):
                return
            task, number = self._waiting.popleft(), next(self._numbers)
            task.deadline = time.monotonic() + task.timeout
            self._running[number] = task
            self._connection.send(Envelope(number, task.request, task.timeout))
