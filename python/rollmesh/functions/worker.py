"""The process that imports and calls users' functions. It imports nothing heavy of ours."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from rollmesh import linux
from rollmesh.errors import InputError, first_line
from rollmesh.functions.loading import load_function, users_traceback
from rollmesh.functions.messages import Failure, Request, Result, Signature
from rollmesh.functions.results import read_scores, read_text


def serve(connection: Connection) -> None:
    """Answers its set-up with a Signature per function, and then each Request with a Result."""
    parent, sys.path[:], kind, names = connection.recv()
    # A function that never returns would not notice that the run has died.
    linux.die_with_parent(parent)
    try:
        functions = [load_function(kind, name) for name in names]
    except InputError as error:
        connection.send(Failure(str(error)))
        return
    connection.send([_describe(function) for function in functions])
    with asyncio.Runner() as runner:  # one loop for all calls: clients and semaphores bind to it
        while True:
            request: Request = connection.recv()
            connection.send(_call(kind, functions[request.function], request, runner))


def _describe(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    return Signature(
        names=[each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        takes_any=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )


def _call(
    kind: str, function: Callable[..., Any], request: Request, runner: asyncio.Runner
) -> Result:
    if request.arguments is None:
        return _make_schema(function)
    try:
        result = function(**request.arguments)
        if inspect.iscoroutine(result):
            result = runner.run(result)
        return read_text(result) if kind == "tool" else read_scores(result, request.samples)
    except InputError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:
        return Failure(f"raised:\n{users_traceback(error)}")


def _make_schema(function: Callable[..., Any]) -> Result:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return dict(get_json_schema(function))
    except Exception as error:  # transformers raises several kinds
        return Failure(first_line(error))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
