"""Hosts many episodes of an environment in one process, each with an instance and a thread."""

import asyncio
import ctypes
import functools
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.connection import NonBlockingConnection
from rollmesh.user_code.protocol import Envelope, EpisodeRequest, Failure, Observation, Result
from rollmesh.user_code.results import read_error, read_reset, read_step

_CLOSE_SECONDS = 60


def list_reset_parameters(name: str, make: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of `reset`, and refuses a class that lacks `reset` or `step`.

    A factory function gives an empty list, since its class is unknown until it runs.
    """
    if isinstance(make, functools.partial):
        make = make.func
    if inspect.isclass(make) and not hasattr(make, "__getattr__"):
        for method in ("reset", "step"):
            if not callable(getattr(make, method, None)):
                raise InputError(
                    f"environment {name} has no `{method}` method. Give it `reset`, and a "
                    "`step(text)` that returns (observation, reward, done). Functions for the "
                    "model to call go in `tools`."
                )
    reset = inspect.getattr_static(make, "reset", None)
    return (
        list(inspect.signature(reset).parameters.values())[1:] if inspect.isfunction(reset) else []
    )


class _EnvironmentInstance:
    """One episode's instance. Its synchronous methods all run on one thread, which objects such as
    SQLite connections require."""

    def __init__(self) -> None:
        self._instance: Any = None
        self._executor = ThreadPoolExecutor(1)
        self._busy_thread: int | None = None

    async def run(self, make: Callable[..., Any], request: EpisodeRequest) -> Observation:
        if request.method == "reset":
            self._instance = await self._call(make, **request.args)
            parameters = inspect.signature(self._instance.reset).parameters
            takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
            columns = {
                name: value
                for name, value in request.columns.items()
                if takes_any or name in parameters
            }
            return read_reset(await self._call(self._instance.reset, **columns))
        if request.method == "step":
            return read_step(await self._call(self._instance.step, request.text))
        try:
            if hasattr(self._instance, "close"):
                await self._call(self._instance.close)
        finally:
            self._executor.shutdown(wait=False)
        return Observation()

    def interrupt(self) -> None:
        """Stops an overdue call at its next line of Python. A call that is blocked outside Python
        ends only with the process."""
        if thread := self._busy_thread:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
            )
        self._executor = ThreadPoolExecutor(1)  # `close` needs a thread that is not stuck

    async def _call(
        self, function: Callable[..., Any], /, *arguments: object, **named: object
    ) -> Any:
        def attempt() -> tuple[Any, BaseException | None]:
            self._busy_thread = threading.get_ident()
            try:
                return function(*arguments, **named), None
            except BaseException as error:  # a future cannot carry StopIteration, for example
                return None, error
            finally:
                self._busy_thread = None

        result, error = await asyncio.get_running_loop().run_in_executor(self._executor, attempt)
        if error:
            raise error
        return await result if inspect.isawaitable(result) else result


async def host_episodes(connection: Connection, make: Callable[..., Any]) -> None:
    """Answers each Envelope when its call ends or times out, and closes all open episodes when the
    connection ends."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Envelope | None] = asyncio.Queue()
    pipe = NonBlockingConnection(
        connection, lambda each: loop.call_soon_threadsafe(inbox.put_nowait, each)
    )
    episodes: dict[int, _EnvironmentInstance] = {}
    has_overdue_calls = False

    async def answer(number: int, request: EpisodeRequest, seconds: float) -> None:
        nonlocal has_overdue_calls
        episode = episodes.setdefault(request.episode, _EnvironmentInstance())
        if request.method == "close":
            del episodes[request.episode]
        result: Result
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await episode.run(make, request)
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
            group.create_task(answer(-1, EpisodeRequest(episode, "close"), _CLOSE_SECONDS))
    if has_overdue_calls:
        os._exit(0)  # a normal exit would wait for the threads of the overdue calls
