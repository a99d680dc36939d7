"""Runs users' rewards, tools and environments in the calling process, without pickling them."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from rollmesh.config.objects import FunctionSource
from rollmesh.errors import InputError
from rollmesh.errors.secrets import KnownSecrets
from rollmesh.user_code.instances import CLOSE_SECONDS, EnvironmentInstance
from rollmesh.user_code.invocations import Calls, Invocation, call_function
from rollmesh.user_code.libraries.mcp_tools import close_servers
from rollmesh.user_code.local_imports import LocalImports
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.protocol import (
    CallRequest,
    EpisodeRequest,
    Failure,
    FunctionKind,
    Result,
    Signature,
)
from rollmesh.user_code.signatures import read_signature
from rollmesh.user_code.time_limit import Overdue, call_with_limit


class _Awaited(NamedTuple):
    invocation: Invocation
    future: Future[None]


class InlinePool(Pool):
    """Runs synchronous code on the owner's thread as soon as it is submitted, and awaits whatever
    that returns on a background event loop."""

    def __init__(
        self,
        kind: FunctionKind,
        functions: Sequence[FunctionSource],
        secrets: KnownSecrets | None = None,
    ) -> None:
        super().__init__(secrets)
        self._kind = kind
        with contextlib.ExitStack() as stack:
            imports = stack.enter_context(contextlib.closing(LocalImports()))
            try:
                self._functions = [imports.load(kind, each) for each in functions]
            except InputError as error:
                raise InputError(self._secrets.hide(str(error))) from None
            self._signatures = [
                read_signature(kind, str(source), function)
                for source, function in zip(functions, self._functions, strict=True)
            ]
            self._undo_imports = stack.pop_all()
        self.source_files = imports.source_files
        self._instances: dict[int, EnvironmentInstance] = collections.defaultdict(
            lambda: EnvironmentInstance(self._functions[0])
        )
        self._awaited: dict[PoolTask, _Awaited] = {}
        self._inbox: queue.SimpleQueue[PoolTask] = queue.SimpleQueue()  # those whose wait is over

    def close(self) -> None:
        with self._undo_imports:
            for task in list(self._awaited):
                if not _is_closing(task.request):
                    self._cancel(task)
            for episode in list(self._instances):
                self.submit(PoolTask(EpisodeRequest(episode, "close"), CLOSE_SECONDS))
            self._finish_awaited()
            if self._kind == "tool":
                close_servers()

    def signatures(self) -> list[Signature]:
        return self._signatures

    def submit(self, task: PoolTask) -> PoolTask:
        if task.runs_alone:
            self._finish_awaited()
        self._advance(task, Invocation(self._answer(_copy(task.request))))
        if task.runs_alone:
            self._finish_awaited()
        return task

    def poll(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._resume(self._inbox.get(timeout=seconds))
        while not self._inbox.empty():
            self._resume(self._inbox.get())
        now = time.monotonic()
        for task, awaited in list(self._awaited.items()):
            if now > task.deadline and not awaited.future.done():
                self._cancel(task)
                task.result = _overdue(task)

    def find_instance(self, episode: int) -> object:
        return self._instances[episode].value

    def _answer(self, request: CallRequest | EpisodeRequest) -> Calls[Result]:
        if isinstance(request, CallRequest):
            return call_function(self._kind, self._functions[request.function], request)
        instance = self._instances[request.episode]
        if _is_closing(request):
            del self._instances[request.episode]
        return instance.answer(request)

    def _advance(self, task: PoolTask, invocation: Invocation) -> None:
        try:
            result = call_with_limit(invocation.advance, task.timeout)
        except Overdue:
            invocation.abandon()
            result = _overdue(task)
        if result is not None:
            task.result = self._hide_secrets(result)
            return
        task.deadline = time.monotonic() + task.timeout
        future = asyncio.run_coroutine_threadsafe(invocation.wait(), _start_event_loop())
        self._awaited[task] = _Awaited(invocation, future)
        future.add_done_callback(lambda _: self._inbox.put(task))

    def _resume(self, task: PoolTask) -> None:
        if awaited := self._awaited.pop(task, None):  # a cancelled task is no longer there
            self._advance(task, awaited.invocation)

    def _cancel(self, task: PoolTask) -> None:
        invocation, future = self._awaited.pop(task)
        future.cancel()
        invocation.abandon()

    def _finish_awaited(self) -> None:
        while self._awaited:
            self.poll(0.1)


@functools.cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that all pools share. It outlives them, since the user's clients and
    semaphores stay bound to it from one run to the next."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rollmesh-user-code", daemon=True).start()
    return loop


def _copy(request: CallRequest | EpisodeRequest) -> CallRequest | EpisodeRequest:
    """Returns the request as another process would get it: with decoded images, and with rows and
    completions that the function may modify."""
    if isinstance(request, CallRequest) and request.shared:
        copy = pickle.loads(pickle.dumps(dataclasses.replace(request, shared={})))
        copy.shared.update(request.shared)
    else:
        copy = pickle.loads(pickle.dumps(request))
    assert isinstance(copy, CallRequest | EpisodeRequest)
    return copy


def _is_closing(request: CallRequest | EpisodeRequest) -> bool:
    return isinstance(request, EpisodeRequest) and request.method == "close"


def _overdue(task: PoolTask) -> Failure:
    return Failure(f"took over {task.timeout:g} s, and was ended.")
