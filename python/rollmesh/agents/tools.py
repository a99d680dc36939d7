"""Runs the tools that a model calls: the recipe's functions, those of MCP servers, and an
environment's methods."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.agents.environments import Episode
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import name_tool
from rollmesh.errors import InputError, suggest
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.protocol import CallRequest, Failure, Result, ToolResult

_CALLS_PER_TURN = 16
_SCHEMA_SECONDS = 600


@dataclass
class RunningCall:
    name: str
    poll: Callable[[], Result | None]  # returns None while the call is running
    is_refused: bool = False  # it was not run, through the model's own fault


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
        own = [(at, each) for at in range(len(recipe.tools)) for each in self._describe(at)]
        self.schemas = [schema for _, schema in own] + list(method_schemas)
        self._names = list(map(name_tool, self.schemas))
        self._entries = {name_tool(schema): at for at, schema in own}  # each tool's in `tools`
        if repeated := [name for name in self._names if self._names.count(name) > 1]:
            has_server = any(tool.mcp for tool in recipe.tools)
            other = ", or leave an MCP server's out with `only`" if has_server else ""
            raise InputError(f"two `tools` are called {repeated[0]}. Rename one{other}.")
        if self.schemas and recipe.sampling.has_format:
            warn(
                "each turn must follow the format in `sampling`, so the model can call a tool only "
                "if that format allows the text of a call."
            )

    def start(self, calls: Sequence[dict[str, Any]], episode: Episode | None) -> list[RunningCall]:
        """Starts the `tool_calls` of a message."""
        return [
            self._start(call["function"]["name"], call["function"]["arguments"], episode)
            if at < _CALLS_PER_TURN
            else _refuse(call["function"]["name"], f"a turn may make {_CALLS_PER_TURN} calls.")
            for at, call in enumerate(calls)
        ]

    def read(self, call: RunningCall) -> ToolResult:
        """Returns a finished call's result. A failure becomes an error message for the model, which
        may have caused it."""
        result = call.poll()
        if isinstance(result, ToolResult):
            return result
        assert isinstance(result, Failure)
        if not self._has_warned and not call.is_refused:
            self._has_warned = True
            self._warn(
                f"tool {call.name} {result.text}\nFailures are counted, and told to the model."
            )
        last_line = (result.text.splitlines() or [""])[-1]
        message = result.text if result.message is None else result.message
        return ToolResult(f"error: {last_line}", str({"error": message}))

    def _start(
        self, name: str, arguments: dict[str, object], episode: Episode | None
    ) -> RunningCall:
        if name not in self._names:
            return _refuse(name, "there is no such tool.", f"Tool {name} not found.")
        if name not in self._entries:
            assert episode
            return RunningCall(name, episode.call_tool(name, arguments))
        index = self._entries[name]
        task = self.pool.submit(
            PoolTask(self._request(index, name, arguments), self._tools[index].timeout)
        )
        return RunningCall(name, lambda: task.result)

    def _request(self, index: int, name: str | None, arguments: dict[str, object]) -> CallRequest:
        """Without a `name`, the request asks for the entry's schemas."""
        if server := self._tools[index].mcp:
            return CallRequest(index, {"server": server, "name": name, "arguments": arguments})
        return CallRequest(index, arguments if name else None)

    def _describe(self, index: int) -> Iterator[dict[str, Any]]:
        tool = self._tools[index]
        result = self.pool.run(PoolTask(self._request(index, None, {}), _SCHEMA_SECONDS))
        if isinstance(result, Failure):
            raise InputError(f"{'MCP server' if tool.mcp else 'tool'} {tool.name} {result.text}")
        if isinstance(result, dict):
            yield result
            return
        assert isinstance(result, ToolResult)
        schemas = {name_tool(schema): schema for schema in json.loads(result.text)}
        if not schemas:
            raise InputError(f"MCP server {tool.name} has no tools. Remove it from `tools`.")
        for name in dict.fromkeys(tool.only or schemas):
            if name not in schemas:
                raise InputError(
                    f"MCP server {tool.name} has no tool `{name}`. {suggest(name, schemas)}"
                )
            yield schemas[name]


def _refuse(name: str, text: str, message: str | None = None) -> RunningCall:
    return RunningCall(name, lambda: Failure(text, message), is_refused=True)
