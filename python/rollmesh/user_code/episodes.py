"""Hosts many episodes of an environment in one process, each with an instance and a thread."""

import asyncio
import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from rollmesh.user_code.connection import NonBlockingConnection
from rollmesh.user_code.instances import CLOSE_SECONDS, EnvironmentInstance
from rollmesh.user_code.invocations import Invocation
from rollmesh.user_code.protocol import Envelope, EpisodeRequest, Failure, Result
from rollmesh.user_code.results import read_error


class _ThreadedInstance:
    """An instance whose synchronous methods all run on one thread, which objects such as SQLite
    connections require."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._instance = EnvironmentInstance(make)
        self._executor = ThreadPoolExecutor(1)
        self._busy_thread: int | None = None

    async def run(self, request: EpisodeRequest) -> Result:
        invocation = Invocation(self._instance.answer(request))
        loop = asyncio.get_running_loop()
        try:
            while True:
                result = await loop.run_in_executor(self._executor, self._advance, invocation)
                if result is not None:
                    return result
                await invocation.wait()
        finally:
            if request.method == "close":
                self._executor.shutdown(wait=False)

    def interrupt(self) -> None:
        """Stops an overdue call at its next line of Python. A call that is blocked outside Python
        ends only with the process."""
        if thread := self._busy_thread:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
            )
        self._executor = ThreadPoolExecutor(1)  # `close` needs a thread that is not stuck

    def _advance(self, invocation: Invocation) -> Result | None:
        self._busy_thread = threading.get_ident()
        try:
            return invocation.advance()
        finally:
            self._busy_thread = None


async def host_episodes(connection: Connection, make: Callable[..., Any]) -> None:
    """Answers each Envelope when its call ends or times out, and closes all open episodes when the
    connection ends."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Envelope | None] = asyncio.Queue()
    pipe = NonBlockingConnection(
        connection, lambda each: loop.call_soon_threadsafe(inbox.put_nowait, each)
    )
    episodes: dict[int, _ThreadedInstance] = {}
    has_overdue_calls = False

    async def answer(number: int, request: EpisodeRequest, seconds: float) -> None:
        nonlocal has_overdue_calls
        episode = episodes.setdefault(request.episode, _ThreadedInstance(make))
        if request.method == "close":
            del episodes[request.episode]
        result: Result
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await episode.run(request)
        except BaseException as error:
            result = read_error(error)
        if limit.expired():
            has_overdue_calls = True
            episode.interrupt()
            result = Failure(f"took over {seconds:g} s, and was ended.", is_still_running=True)
        pipe.send((number, result))

    async with asyncio.TaskGroup() as group:
        while envelope := await inbox.get():
            assert isinstance(envelope.request, EpisodeRequest)
            group.create_task(answer(envelope.number, envelope.request, envelope.timeout))
        await asyncio.sleep(0)  # lets the newest calls start before their episodes close
        for episode in list(episodes):
            # The number -1 belongs to no request: the pool no longer waits for answers.
            group.create_task(answer(-1, EpisodeRequest(episode, "close"), CLOSE_SECONDS))
    if has_overdue_calls:
        os._exit(0)  # a normal exit would wait for the threads of the overdue calls
