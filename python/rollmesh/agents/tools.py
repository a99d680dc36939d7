"""Runs the tools that a model calls: the recipe's functions, and an environment's methods."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.agents.environments import Episode
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.tool_parser import find_tool_calls
from rollmesh.errors import InputError
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.protocol import CallRequest, Failure, Result, ToolResult

_CALLS_PER_TURN = 16
_SCHEMA_SECONDS = 600


@dataclass
class ToolCall:
    name: str
    poll: Callable[[], Result | None]  # returns None while the call is running


class Tools:
    def __init__(
        self,
        recipe: Recipe,
        pool: Pool,
        warn: Callable[[str], None],
        method_schemas: Sequence[dict[str, Any]] = (),
    ) -> None:
        """`pool` must have been opened with the recipe's tools, in the recipe's order.
        `method_schemas` describe the environment's tools."""
        self.pool = pool
        self._tools = recipe.tools
        self._warn = warn
        self._has_warned = False
        pool.signatures()  # waits until the tools have loaded
        self.schemas = [self._describe(index) for index in range(len(recipe.tools))]
        self.schemas += method_schemas
        self._names = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"two `tools` are called {repeated[0]}. Rename one.")

    def start(self, text: str, episode: Episode | None) -> list[ToolCall]:
        """Starts the tool calls in a turn's text. A call of an unknown tool is returned as
        failed."""
        found = itertools.islice(find_tool_calls(text), _CALLS_PER_TURN) if self.schemas else ()
        return [ToolCall(name, self._start(name, arguments, episode)) for name, arguments in found]

    def read(self, call: ToolCall) -> ToolResult:
        """Returns a finished call's result. A failure becomes an error message for the model, which
        may have caused it."""
        result = call.poll()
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

    def _start(
        self, name: str, arguments: dict[str, object], episode: Episode | None
    ) -> Callable[[], Result | None]:
        if name not in self._names:
            return lambda: Failure("there is no such tool.", f"Tool {name} not found.")
        index = self._names.index(name)
        if index >= len(self._tools):
            assert episode
            return episode.call_tool(name, arguments)
        task = self.pool.submit(PoolTask(CallRequest(index, arguments), self._tools[index].timeout))
        return lambda: task.result

    def _describe(self, index: int) -> dict[str, Any]:
        result = self.pool.run(PoolTask(CallRequest(index, None), _SCHEMA_SECONDS))
        if isinstance(result, Failure):
            raise InputError(f"tool {self._tools[index].function} {result.text}")
        assert isinstance(result, dict)
        return result
