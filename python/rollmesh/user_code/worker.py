"""The process that loads and calls users' functions. It must not import torch or the engine."""

import asyncio
import contextlib
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from rollmesh.errors import InputError, first_line
from rollmesh.system.streams import protect_output
from rollmesh.user_code.episodes import host_episodes, list_reset_parameters
from rollmesh.user_code.loading import list_users_files, load_function
from rollmesh.user_code.protocol import (
    CallRequest,
    Failure,
    FunctionKind,
    ProcessReady,
    ProcessSetup,
    Result,
    Signature,
)
from rollmesh.user_code.reaper import fork_under_reaper
from rollmesh.user_code.results import read_error, read_scores, read_tool_result


def serve(connection: Connection) -> None:
    """Answers the setup with ProcessReady or a Failure, and then each Envelope until None comes."""
    setup: ProcessSetup = connection.recv()
    sys.path[:] = setup.path
    try:
        functions = {
            index: load_function(setup.kind, each) for index, each in setup.functions.items()
        }
        signatures = {
            index: _describe(
                list_reset_parameters(str(setup.functions[index]), function)
                if setup.kind == "environment"
                else list(inspect.signature(function).parameters.values())
            )
            for index, function in functions.items()
        }
    except InputError as error:
        connection.send(Failure(str(error)))
        return
    connection.send(ProcessReady(signatures, list_users_files()))
    # All calls share one event loop, since async clients and semaphores are bound to a loop.
    with asyncio.Runner() as runner:
        if setup.kind == "environment":
            runner.run(host_episodes(connection, functions[0]))
            return
        while envelope := connection.recv():
            request = envelope.request
            result = _call(setup.kind, functions[request.function], request, runner)
            connection.send((envelope.number, result))


def _describe(parameters: Sequence[inspect.Parameter]) -> Signature:
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    return Signature(
        names=[each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        takes_any=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )


def _call(
    kind: FunctionKind, function: Callable[..., Any], request: CallRequest, runner: asyncio.Runner
) -> Result:
    if request.arguments is None:
        return _make_schema(function)
    try:
        result = function(**request.arguments)
        if inspect.isawaitable(result):
            result = runner.run(_wait_for(result))
        if kind == "tool":
            return read_tool_result(result)
        return read_scores(result, request.samples, request.log)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return read_error(error)


async def _wait_for(result: Awaitable[object]) -> object:
    return await result


def _make_schema(function: Callable[..., Any]) -> Result:
    try:
        from transformers.utils.chat_template_utils import get_json_schema

        return dict(get_json_schema(function))
    except Exception as error:  # transformers raises several kinds
        return Failure(first_line(error))


if __name__ == "__main__":
    parent, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    fork_under_reaper(parent, descriptor)
    protect_output()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(descriptor))
