"""The side of an `AgentPool`'s process: it forks hosts, or runs episodes as one."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import inspect
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from typing import Any, NoReturn

from rollmesh.user_code.agent_protocol import (
    AgentTraits,
    Cancel,
    ForkRequest,
    HostRequest,
    RowsRequest,
    RunningMarks,
    Started,
)
from rollmesh.user_code.connection import NonBlockingConnection
from rollmesh.user_code.invocations import Invocation, call_function, run_to_end
from rollmesh.user_code.protocol import CallRequest, Envelope
from rollmesh.user_code.reaper import fork_under_reaper
from rollmesh.user_code.results import read_error, to_plain

_CLEAN_UP_SECONDS = 3
_episode = contextvars.ContextVar("episode", default=0)


def serve_agent(connection: Connection, agent: Callable[..., Any], marks: RunningMarks) -> None:
    is_async = any(map(inspect.iscoroutinefunction, (agent, type(agent).__call__)))
    # A fork has none of its parent's threads, and torch's pools and devices do not survive one.
    can_fork = threading.active_count() == 1 and "torch" not in sys.modules
    connection.send(traits := AgentTraits(is_async, can_fork))
    gc.freeze()  # the collector would copy every page that a fork shares

    def host(own: Connection, request: HostRequest) -> None:
        if is_async:
            _host_async(own, agent, functools.partial(marks.write, request.host))
        else:
            _host_plain(own, agent)

    while request := connection.recv():
        if isinstance(request, RowsRequest):
            connection.send(_list_rows(agent, request.split))
        elif isinstance(request, ForkRequest):
            _fork(connection, traits, functools.partial(host, request=request))
        else:
            host(connection, request)
            return


def _list_rows(agent: Any, split: str) -> object:
    try:
        return to_plain(list(agent.list_rows(split)))
    except Exception as error:
        return read_error(error)


def _fork(connection: Connection, traits: AgentTraits, host: Callable[[Connection], None]) -> None:
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
        (descriptor,) = recvfds(end, 1)
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that an ended host leaves no zombie
    parent = os.getpid()
    if child := os.fork():
        os.close(descriptor)
        connection.send(child)
        return
    try:
        connection.close()
        fork_under_reaper(parent, descriptor)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Python reseeds only its own generator in a fork
        own = Connection(descriptor)
        own.send(traits)
        with contextlib.suppress(EOFError, ConnectionError):
            host(own)
    except Exception:
        traceback.print_exc()
    finally:
        _exit()


def _exit() -> NoReturn:
    """Exits without waiting for threads, and without the exit handlers of the parent's imports."""
    os._exit(0)


def _host_plain(connection: Connection, agent: Callable[..., Any]) -> None:
    with contextlib.closing(asyncio.Runner()) as runner:
        while envelope := connection.recv():
            connection.send(Started(envelope.number))
            calls = call_function("agent", agent, envelope.request)
            connection.send((envelope.number, run_to_end(calls, runner)))


class _MarkingLoop(asyncio.SelectorEventLoop):
    """Marks the episode to which each step of a task belongs, while that step runs."""

    def __init__(self, mark: Callable[[int], None]) -> None:
        self._mark = mark
        super().__init__()

    def call_soon(
        self, callback: Callable[..., object], *args: object, context: Any = None
    ) -> asyncio.Handle:
        return super().call_soon(self._run_marked, callback, *args, context=context)

    def _run_marked(self, callback: Callable[..., object], *args: object) -> None:
        self._mark(_episode.get())
        callback(*args)
        self._mark(0)  # a SystemExit leaves the mark, since it ends the process


def _host_async(
    connection: Connection, agent: Callable[..., Any], mark: Callable[[int], None]
) -> NoReturn:
    loop = _MarkingLoop(mark)
    asyncio.set_event_loop(loop)
    tasks: dict[int, asyncio.Task[None]] = {}
    closed = loop.create_future()

    async def run_episode(number: int, request: CallRequest) -> None:
        # Writing on this thread gets a result out before another episode can kill the process.
        connection.send(Started(number))
        invocation = Invocation(call_function("agent", agent, request))
        while (result := invocation.advance()) is None:
            await invocation.wait()
        del tasks[number]
        connection.send((number, result))

    def handle(message: Envelope | Cancel | None) -> None:
        if isinstance(message, Envelope):
            assert isinstance(message.request, CallRequest)
            context = contextvars.copy_context()
            context.run(_episode.set, message.number)
            episode = run_episode(message.number, message.request)
            tasks[message.number] = loop.create_task(episode, context=context)
        elif isinstance(message, Cancel):
            connection.send(message)
            if task := tasks.get(message.episode):
                task.cancel()
        else:
            closed.set_result(None)

    NonBlockingConnection(connection, lambda message: loop.call_soon_threadsafe(handle, message))
    try:
        loop.run_until_complete(closed)
        for task in tasks.values():
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks.values(), timeout=_CLEAN_UP_SECONDS))
    finally:
        _exit()
