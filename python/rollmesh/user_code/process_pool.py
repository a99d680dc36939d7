"""Runs users' rewards, tools and environments in processes that can be killed at a deadline."""

import collections
import contextlib
import dataclasses
import os
import queue
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollmesh.config.objects import FunctionSource
from rollmesh.errors import InputError
from rollmesh.errors.secrets import KnownSecrets
from rollmesh.user_code.callables import pickle_function
from rollmesh.user_code.child_process import EXIT_SECONDS
from rollmesh.user_code.loading import find_folder
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.process import PoolProcess
from rollmesh.user_code.protocol import (
    EpisodeRequest,
    Failure,
    FunctionKind,
    Interrupted,
    ProcessReady,
    ProcessSetup,
    Signature,
)

# The pool grows only under load, since each new process repeats the time and the memory of the
# imports.
_SECONDS_BEFORE_GROWING = 0.5
_EPISODES_BEFORE_GROWING = 32


@dataclasses.dataclass
class _Folder:
    """The functions of one folder, and the tasks that wait for them.

    Each folder has its own processes, so that two folders can each import their own `utils.py`.
    Built-ins, functions of modules and callables count as one folder.
    """

    setup: ProcessSetup
    # The tasks that are not yet assigned to a process.
    tasks: collections.deque[PoolTask] = dataclasses.field(default_factory=collections.deque)


class ProcessPool(Pool):
    """Runs functions of one kind, in at most `size` processes for each folder."""

    def __init__(
        self,
        kind: FunctionKind,
        functions: Sequence[FunctionSource],
        size: int,
        secrets: KnownSecrets | None = None,
    ) -> None:
        super().__init__(secrets)
        self._size = size
        path = [*sys.path, os.getcwd()]
        folders: dict[Path | None, _Folder] = {}
        self._folder_of: list[_Folder] = []
        for index, function in enumerate(functions):
            place = find_folder(function) if isinstance(function, str) else None
            folder = folders.setdefault(place, _Folder(ProcessSetup(kind, {}, path)))
            folder.setup.functions[index] = (
                function if isinstance(function, str) else pickle_function(kind, function)
            )
            self._folder_of.append(folder)
        self._folders = list(folders.values())
        self._inbox: queue.SimpleQueue[tuple[PoolProcess, Any]] = queue.SimpleQueue()
        self._signatures: dict[int, Signature] = {}
        self._processes: list[PoolProcess] = []
        for folder in self._folders:
            self._start_process(folder)

    def close(self) -> None:
        for process in self._processes:
            process.ask_to_exit()
        deadline = time.monotonic() + EXIT_SECONDS
        while self._processes:
            self._processes.pop().kill(grace=deadline - time.monotonic())

    def signatures(self) -> list[Signature]:
        while len(self._signatures) < len(self._folder_of):
            self.poll(1)
        return [signature for _, signature in sorted(self._signatures.items())]

    def submit(self, task: PoolTask) -> PoolTask:
        """An episode's tasks go to the process that has its instance."""
        request = task.request
        if isinstance(request, EpisodeRequest):
            host = next((p for p in self._processes if request.episode in p.episodes), None)
            starts_episode = request.method in ("describe", "reset")
            if host and not (starts_episode and host.is_retired):
                host.assign(task)
                return task
            if not starts_episode:
                task.result = Interrupted(was_running=False)
                return task
            if host:  # a reused instance would keep a retired process alive
                host.assign(PoolTask(EpisodeRequest(request.episode, "close"), task.timeout))
        folder = self._folder_of[request.function]
        folder.tasks.append(task)
        self._dispatch(folder)
        return task

    def poll(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(*self._inbox.get(timeout=seconds))
        while not self._inbox.empty():
            self._handle(*self._inbox.get())
        for process in list(self._processes):
            if not self._inbox.empty():
                # A result arrived while another process was being killed, so this one may no longer
                # be overdue.
                break
            if limit := process.find_overrun():
                self._end(process, f"took over {limit:g} s, and was ended")
            elif process.is_retired and process.is_unused:
                self._end(process, "was ended")
        for folder in self._folders:
            self._dispatch(folder)

    def _start_process(self, folder: _Folder) -> None:
        self._processes.append(PoolProcess(folder.setup, lambda *entry: self._inbox.put(entry)))

    def _dispatch(self, folder: _Folder) -> None:
        own = [p for p in self._processes if p.setup is folder.setup and not p.is_retired]
        while folder.tasks and (free := [process for process in own if process.has_room]):
            min(free, key=lambda process: len(process.episodes)).assign(folder.tasks.popleft())
        if len(own) < self._size and _needs_process(folder, own):
            self._start_process(folder)

    def _handle(self, process: PoolProcess, message: Any) -> None:
        if process not in self._processes:
            return
        if message is None:
            self._end(process, "ended its process")
        elif isinstance(message, Failure):
            raise InputError(self._secrets.hide(message.text))
        elif isinstance(message, ProcessReady):
            process.is_ready = True
            self._signatures |= message.signatures
            self.source_files.update(message.source_files)
        else:
            number, result = message
            process.finish(number, self._hide_secrets(result))

    def _end(self, process: PoolProcess, cause: str) -> None:
        self._processes.remove(process)
        process.kill()
        if not process.is_ready:
            names = ", ".join(map(str, process.setup.functions.values()))
            raise InputError(f"importing {process.setup.kind} {names} {cause}. Mend the file.")
        process.abandon_tasks(Failure(f"{cause}."))


def _needs_process(folder: _Folder, own: Sequence[PoolProcess]) -> bool:
    if not own:
        return bool(folder.tasks)
    if folder.setup.kind == "environment":
        return all(len(process.episodes) >= _EPISODES_BEFORE_GROWING for process in own)
    starting = sum(not process.is_ready for process in own)
    return (
        len(folder.tasks) > starting
        and time.monotonic() - folder.tasks[0].submitted > _SECONDS_BEFORE_GROWING
    )
