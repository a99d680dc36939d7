"""Calls the user's code for one request, and leaves it to the pool where each part runs."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from rollmesh.errors import InputError, first_line
from rollmesh.user_code.protocol import CallRequest, FunctionKind, Result
from rollmesh.user_code.results import read_agent_result, read_error, read_scores, read_tool_result

T = TypeVar("T")
# A generator that yields calls of the user's code. It is sent what each call returns, after that
# has been awaited if it is awaitable. It is closed if a call raises.
Calls = Generator[Callable[[], Any], Any, T]


class Invocation:
    """A request under way. Its owner alternates between `advance` on the thread that is meant for
    synchronous code, and `wait` on an event loop, until `advance` returns the result."""

    def __init__(self, calls: Calls[Result]) -> None:
        self._calls = calls
        self._value: Any = None
        self._error: BaseException | None = None

    def advance(self) -> Result | None:
        """Returns the result, or None if the user's code has returned an awaitable.

        Only KeyboardInterrupt is raised. Any other exception becomes a Failure.
        """
        try:
            if self._error:
                raise self._error
            while True:
                try:
                    call = self._calls.send(self._value)
                except StopIteration as end:
                    result: Result = end.value
                    return result
                self._value = call()
                if inspect.isawaitable(self._value):
                    return None
        except BaseException as error:
            self.abandon()
            if isinstance(error, KeyboardInterrupt):
                raise
            return read_error(error)

    async def wait(self) -> None:
        """Never raises, since a SystemExit would end a loop that other calls share."""
        awaitable: Awaitable[object] = self._value
        try:
            self._value = await awaitable
        except BaseException as error:
            self._error = error

    def abandon(self) -> None:
        self._calls.close()


def run_to_end(calls: Calls[Result], runner: asyncio.Runner) -> Result:
    """Runs the calls on this thread, and awaits what they return on the runner's loop."""
    invocation = Invocation(calls)
    while (result := invocation.advance()) is None:
        runner.run(invocation.wait())
    return result


def call_function(
    kind: FunctionKind, function: Callable[..., Any], request: CallRequest
) -> Calls[Result]:
    """Answers a request to a reward, a tool or an agent."""
    if request.arguments is None:
        return describe_tool(function)
    result = yield functools.partial(function, **request.arguments, **request.shared)
    if kind == "tool":
        return read_tool_result(result)
    if kind == "agent":
        return read_agent_result(result)
    return read_scores(result, request.samples, request.log)


def describe_tool(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        from transformers.utils.chat_template_utils import get_json_schema

        return dict(get_json_schema(function))
    except Exception as error:  # transformers raises several kinds
        raise InputError(
            f"cannot be described to the model ({first_line(error)}). Give it type hints, and a "
            "docstring with an `Args:` section."
        ) from None
