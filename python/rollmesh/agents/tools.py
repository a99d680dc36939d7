"""Runs the tools that a model calls, in processes of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.tool_parser import find_tool_calls
from rollmesh.errors import InputError
from rollmesh.user_code.pool import ProcessPool
from rollmesh.user_code.process import PoolTask
from rollmesh.user_code.protocol import CallRequest, Failure, ToolResult

_CALLS_PER_TURN = 16
_SCHEMA_SECONDS = 600


@dataclass
class ToolCall:
    name: str
    task: PoolTask


class Tools:
    def __init__(self, recipe: Recipe, pool: ProcessPool, warn: Callable[[str], None]) -> None:
        """`pool` must have been opened with the recipe's tools, in the recipe's order."""
        self.pool = pool
        self._tools = recipe.tools
        self._warn = warn
        self._has_warned = False
        pool.signatures()  # waits until the tools have loaded
        self.schemas = [self._describe(index) for index in range(len(recipe.tools))]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"two `tools` are called {repeated[0]}. Rename one.")

    def start(self, text: str) -> list[ToolCall]:
        """Starts the tool calls in a turn's text. A call of an unknown tool is returned as
        failed."""
        calls: list[ToolCall] = []
        for name, arguments in find_tool_calls(text) if self._tools else ():
            if len(calls) == _CALLS_PER_TURN:
                break
            if name in self._names:
                index = self._names.index(name)
                task = self.pool.submit(
                    PoolTask(CallRequest(index, arguments), self._tools[index].timeout)
                )
            else:
                unknown = Failure("there is no such tool.", f"Tool {name} not found.")
                # This task is never submitted, so its function index and time limit are dummies.
                task = PoolTask(CallRequest(-1, arguments), 0, result=unknown)
            calls.append(ToolCall(name, task))
        return calls

    def read(self, call: ToolCall) -> ToolResult:
        """Returns a finished call's result. A failure becomes an error message for the model, which
        may have caused it."""
        result = call.task.result
        if isinstance(result, ToolResult):
            return result
        assert isinstance(result, Failure)
        if not self._has_warned and call.name in self._names:
            self._has_warned = True
            self._warn(
                f"tool {call.name} {result.text}\nFailures are counted, and told to the model."
            )
        last_line = (result.text.splitlines() or [""])[-1]
        message = result.text if result.message is None else result.message
        return ToolResult(f"error: {last_line}", str({"error": message}))

    def _describe(self, index: int) -> dict[str, Any]:
        task = self.pool.submit(PoolTask(CallRequest(index, None), _SCHEMA_SECONDS))
        while task.result is None:
            self.pool.poll(1)
        if isinstance(task.result, Failure):
            raise InputError(
                f"tool {self._tools[index].function} cannot be described to the model "
                f"({task.result.text}). "
                "Give it type hints, and a docstring with an `Args:` section."
            )
        assert isinstance(task.result, dict)
        return task.result
