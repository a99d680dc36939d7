"""Runs an agent's episodes in processes, and ends those that hang.

A plain function has a host to itself while it runs. `async` episodes share hosts. If one of those
kills or freezes its host, the others there are interrupted, and their owner may submit them again.
"""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.agent_protocol import AgentTraits, Cancel, Started
from rollmesh.user_code.agent_template import AgentTemplate
from rollmesh.user_code.child_process import (
    EXIT_SECONDS,
    FROZEN_SECONDS,
    IMPORT_SECONDS,
    end_process,
    terminate,
)
from rollmesh.user_code.connection import NonBlockingConnection
from rollmesh.user_code.protocol import AgentResult, CallRequest, Envelope, Failure, Interrupted

_EPISODES_BEFORE_GROWING = 32
_START_SECONDS = 60  # how much longer than its time limit an episode may wait for a busy host
_STALL_SECONDS = 0.25
_ENDING_THREADS = 8

Outcome = AgentResult | Failure | Interrupted


@dataclasses.dataclass(eq=False)
class AgentTask:
    """One attempt at an episode. An `Interrupted` outcome has `was_running` set if the attempt is
    among the suspects for its host's loss."""

    arguments: dict[str, object]
    on_end: Callable[[Outcome], None]
    runs_alone: bool = False
    open_calls: int = 0  # the time limit does not run while the agent waits for the model
    active_at: float = 0  # when it started, or when its latest call ended
    cancelled_at: float | None = None


class _Host:
    def __init__(self, template: AgentTemplate, deliver: Callable[["_Host", Any], object]) -> None:
        self.number = next(template.host_numbers)
        self.process, connection = template.start_host(self.number)
        self.connection = NonBlockingConnection(connection, lambda each: deliver(self, each))
        self.tasks: dict[int, AgentTask] = {}
        self.started_at = time.monotonic()
        self.is_ready = False
        self.is_retired = False  # it takes no new episodes, and is ended after its last

    def end(self, grace: float) -> None:
        end_process(self.process, grace)
        self.connection.close()


class AgentPool:
    """All methods must be called on one thread."""

    def __init__(
        self,
        template: AgentTemplate,
        size: int,
        timeout: float,
        schedule: Callable[[Callable[[], None]], object],
    ) -> None:
        """`template` must have loaded. Other threads call `schedule` to have a function run on the
        pool's thread. The owner must call `end_overdue` ten times a second."""
        self._template, self._size, self._timeout = template, size, timeout
        self._schedule = schedule
        self._is_async = template.traits.is_async
        self._hosts: list[_Host] = []
        self._queue: collections.deque[AgentTask] = collections.deque()
        self._task_numbers = itertools.count(1)
        self._checked_at = time.monotonic()
        self._ending = ThreadPoolExecutor(_ENDING_THREADS, "ending agents")

    def close(self) -> None:
        self._queue.clear()
        for host in list(self._hosts):
            self._dismiss(host, is_orderly=host.is_ready and (self._is_async or not host.tasks))
        self._ending.shutdown()

    def submit(self, task: AgentTask, *, is_urgent: bool = False) -> None:
        self._queue.insert(0 if is_urgent else len(self._queue), task)
        self._dispatch()

    def end_overdue(self) -> None:
        now = time.monotonic()
        self._excuse(now - self._checked_at - _STALL_SECONDS)
        self._checked_at = now
        for host in list(self._hosts):
            if not host.is_ready:
                if now > host.started_at + IMPORT_SECONDS:
                    raise InputError(f"loading {self._template.name} again hangs. Mend it.")
                continue
            for number, task in host.tasks.items():
                is_overdue = not task.open_calls and now > task.active_at + self._timeout
                if is_overdue and task.cancelled_at is None:
                    task.cancelled_at, host.is_retired = now, True
                    if self._is_async:
                        host.connection.send(Cancel(number))
            if culprits := self._find_freezers(host, now):
                self._lose(host, culprits, self._describe_timeout())
        self._dispatch()

    def _excuse(self, seconds: float) -> None:
        """While this thread stalls, no episode's calls arrive, so that time is not the agent's."""
        for host in self._hosts if seconds > 0 else ():
            for task in host.tasks.values():
                task.active_at += seconds
                task.cancelled_at = task.cancelled_at and task.cancelled_at + seconds

    def _find_freezers(self, host: _Host, now: float) -> list[AgentTask]:
        """Returns the overdue tasks that can be ended only together with their host."""
        patience = FROZEN_SECONDS if self._is_async else 0
        unanswered = [
            task
            for task in host.tasks.values()
            if task.cancelled_at is not None and now >= task.cancelled_at + patience
        ]
        # The others may be overdue only because the running episode blocks the event loop.
        running = self._find_running(host)
        return [task for task in unanswered if running in (None, task)]

    def _find_running(self, host: _Host) -> AgentTask | None:
        return host.tasks.get(self._template.marks.read(host.number))

    def _describe_timeout(self) -> Failure:
        return Failure(
            f"neither returned nor called the model for {self._timeout:g} s, and was ended."
        )

    def _dispatch(self) -> None:
        while self._queue and (host := self._find_room(self._queue[0])):
            task, number = self._queue.popleft(), next(self._task_numbers)
            task.active_at = time.monotonic() + _START_SECONDS
            host.tasks[number] = task
            host.connection.send(Envelope(number, CallRequest(0, task.arguments), self._timeout))

    def _find_room(self, task: AgentTask) -> _Host | None:
        hosts = [host for host in self._hosts if not host.is_retired]
        shares = self._is_async and not task.runs_alone
        usable = [
            host
            for host in hosts
            if not host.tasks or (shares and not next(iter(host.tasks.values())).runs_alone)
        ]
        best = min(usable, key=lambda host: len(host.tasks), default=None)
        if (best and len(best.tasks) < _EPISODES_BEFORE_GROWING) or len(hosts) >= self._size:
            return best
        self._hosts.append(_Host(self._template, self._deliver))
        return self._hosts[-1]

    def _deliver(self, host: _Host, message: Any) -> None:
        self._schedule(lambda: self._handle(host, message))

    def _handle(self, host: _Host, message: Any) -> None:
        if host not in self._hosts:
            return
        now = time.monotonic()
        match message:
            case Failure():
                raise InputError(self._template.secrets.hide(message.text))
            case None if not host.is_ready:
                raise InputError(f"importing {self._template.name} ended its process. Mend it.")
            case None:
                suspects = list(host.tasks.values())
                running = self._find_running(host)
                culprits = [running] if running else suspects if len(suspects) == 1 else []
                self._lose(host, culprits, Failure("ended its process."))
            case AgentTraits():
                host.is_ready = True
                for task in host.tasks.values():
                    task.active_at = now + _START_SECONDS
            case Started(number) if number in host.tasks:
                host.tasks[number].active_at = now
            case Cancel(number):
                self._finish(host, number, self._describe_timeout())
            case (number, result):
                self._finish(host, number, result)
        self._dispatch()

    def _finish(self, host: _Host, number: int, result: AgentResult | Failure) -> None:
        if not (task := host.tasks.pop(number, None)):
            return
        if host.is_retired and not host.tasks:
            self._dismiss(host, is_orderly=True)
        if isinstance(result, Failure):
            result = Failure(self._template.secrets.hide(result.text))
        task.on_end(result)

    def _lose(self, host: _Host, culprits: list[AgentTask], failure: Failure) -> None:
        self._dismiss(host, is_orderly=False)
        for task in host.tasks.values():
            task.on_end(failure if task in culprits else Interrupted(was_running=not culprits))

    def _dismiss(self, host: _Host, *, is_orderly: bool) -> None:
        self._hosts.remove(host)
        if is_orderly:
            host.connection.send(None)
        else:
            terminate(host.process)
        self._ending.submit(host.end, EXIT_SECONDS)
