"""Finds tool calls in what a model wrote, and runs them in processes of their own."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollmesh.errors import InputError
from rollmesh.functions.messages import Failure, Request
from rollmesh.functions.pool import Pool, Task
from rollmesh.recipe import Recipe

_CALLS_PER_TURN = 16
_SCHEMA_SECONDS = 600
_OPENING = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')


@dataclass
class ToolCall:
    name: str
    task: Task


class Tools:
    def __init__(self, recipe: Recipe, pool: Pool, warn: Callable[[str], None]) -> None:
        """`pool` has the recipe's tools, in order."""
        self.pool = pool
        self._tools = recipe.tools
        self._warn = warn
        self._has_warned = False
        pool.signatures()
        self.schemas = [self._describe(index) for index in range(len(recipe.tools))]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"two `tools` are called {repeated[0]}. Rename one.")

    def start(self, text: str) -> list[ToolCall]:
        """The calls that a turn makes. One that cannot be made has already failed."""
        calls: list[ToolCall] = []
        for name, arguments in find_calls(text) if self._tools else ():
            if len(calls) == _CALLS_PER_TURN:
                break
            if name in self._names:
                index = self._names.index(name)
                task = Task(Request(index, arguments), self._tools[index].timeout)
                self.pool.submit(task)
            else:
                task = Task(Request(-1, arguments), 0, result=Failure("there is no such tool."))
            calls.append(ToolCall(name, task))
        return calls

    def read(self, call: ToolCall) -> str:
        """What the model is told. A failure may well be its own doing, so it hears of that too."""
        result = call.task.result
        if not isinstance(result, Failure):
            return str(result)
        if not self._has_warned and call.name in self._names:
            self._has_warned = True
            self._warn(
                f"tool {call.name} {result.text}\nFailures are counted, and told to the model."
            )
        return f"error: {result.text.splitlines()[-1]}"

    def _describe(self, index: int) -> dict[str, Any]:
        task = Task(Request(index, None), _SCHEMA_SECONDS)
        self.pool.submit(task)
        while task.result is None:
            self.pool.pump(1)
        if isinstance(task.result, Failure):
            raise InputError(
                f"tool {self._tools[index].function} cannot be described to the model "
                f"({task.result.text}). "
                "Give it type hints, and a docstring with an `Args:` section."
            )
        assert isinstance(task.result, dict)
        return task.result


def find_calls(text: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Every family writes a call as JSON with a name and arguments. What surrounds it differs."""
    decoder = json.JSONDecoder()
    position = text.rfind("</think>") + 1
    while opening := _OPENING.search(text, position):
        try:
            call, end = decoder.raw_decode(text, opening.start())
        except (RecursionError, ValueError):
            call, end = {}, 0
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            yield call["name"], arguments
            position = end
        else:
            position = opening.end()
