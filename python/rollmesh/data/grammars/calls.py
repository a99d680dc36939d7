"""Writes the grammar of a turn's tool calls, in the layout of the model's turn format."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from rollmesh.data.chat.turn_formats import CallLayout, TurnFormat
from rollmesh.data.grammars.arguments import ArgumentGrammar
from rollmesh.data.grammars.lark import LarkWriter, write_regex
from rollmesh.errors import InputError

_TOOL_NAME = re.compile(r"[\w.:/-]+")


@dataclasses.dataclass(frozen=True)
class CallRules:
    """The calls that a turn may make."""

    functions: Sequence[dict[str, Any]]
    is_required: bool
    is_parallel: bool


class CallGrammar:
    def __init__(self, writer: LarkWriter, turn_format: TurnFormat, rules: CallRules) -> None:
        self._writer, self._format, self._rules = writer, turn_format, rules
        self._arguments: dict[str, str] = {}  # each tool's rule, by its name
        for function in rules.functions:
            if not _TOOL_NAME.fullmatch(name := function["name"]):
                raise InputError(
                    f"calls of the tool {name[:64]!r} cannot be enforced. Give it a name of "
                    "letters, digits and `_.:/-`."
                )
            self._arguments[name] = writer.rule(
                ArgumentGrammar(writer, function).write(turn_format)
            )

    def write_only_calls(self) -> list[str]:
        """Returns the alternatives of a turn that has calls and no text."""
        writer, first = self._writer, self._format.layout
        if not self._format.open_pattern:  # the call is JSON, as an answer in its place may be
            return [self._write_call(first, lambda head: writer.json_literal(first.opening + head))]
        return [
            f"{writer.literal(layout.opening)} {self._write_after_opening(layout)}"
            for layout in (first, *self._format.other_layouts)
        ]

    def write_free_turn(self) -> list[str]:
        """Returns the alternatives of a turn that may have any text, and then calls."""
        writer, layout = self._writer, self._format.layout
        prose = writer.text_without(layout.opening)
        if heading := self._format.before_answer:
            return [*self.write_only_calls(), f"{writer.literal(heading)} {prose}"]
        return [f"{writer.text_until(layout.opening)} {self._write_after_opening(layout)}", prose]

    def _write_after_opening(self, layout: CallLayout) -> str:
        writer, separator = self._writer, layout.separator
        calls = call = self._write_call(layout, writer.literal)
        if self._rules.is_parallel and separator is not None:
            calls += (
                f" ({writer.literal(separator + layout.opening * (not layout.is_list))} {call})*"
            )
        if layout.is_list:
            return rf'/ ?\[/ {calls} "]"'
        # Some chat templates also write the separator after the last call.
        return f"{calls} {writer.literal(separator)}?" if separator else calls

    def _write_call(self, layout: CallLayout, write_head: Callable[[str], str]) -> str:
        closing = self._writer.literal(layout.closing)
        if layout.before_closing_pattern:
            closing = f"{write_regex(layout.before_closing_pattern)}? {closing}"
        return self._writer.rule(
            " | ".join(
                f"{write_head(layout.before_name + name + layout.after_name)} {arguments} {closing}"
                for name, arguments in self._arguments.items()
            )
        )
