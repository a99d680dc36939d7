"""Parses tool calls and reasoning out of a model's generated text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_OPENING = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')
_END_OF_REASONING = "</think>"
# This placeholder replaces each tool call while the tags around the calls are removed. It is a lone
# surrogate, which decoded text never contains.
_CALL = "\ud800"
_WRAPPED_CALLS = re.compile(
    rf"\n?<tool_call>\s*{_CALL}\s*(?:</tool_call>\s*)?"
    rf"|(?:\[TOOL_CALLS\]\s*)?\[\s*{_CALL}(?:\s*,\s*{_CALL})*\s*\]"
    rf"|{_CALL}"
)


class _ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, object]
    start: int
    end: int


def find_tool_calls(text: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Yields the name and the arguments of each tool call that follows the reasoning."""
    for call in _locate_calls(text.rpartition(_END_OF_REASONING)[2]):
        yield call.name, call.arguments


def parse_turn(text: str) -> dict[str, Any]:
    """Parses a generated turn into a message with `tool_calls` and `reasoning_content`."""
    head, has_ended, content = text.rpartition(_END_OF_REASONING)
    calls = list(_locate_calls(content))
    for call in reversed(calls):
        content = f"{content[: call.start]}{_CALL}{content[call.end :]}"
    reasoning = ""
    if has_ended:  # the <think> tag may be missing, if it was in the prompt
        before, opening, after = head.partition("<think>")
        reasoning = after if opening else before
        content = (before if opening else "") + content.lstrip()
    elif not calls:  # reasoning that was cut off has no </think>
        content, _, reasoning = content.partition("<think>")
    message: dict[str, Any] = {"role": "assistant", "content": _WRAPPED_CALLS.sub("", content)}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message


def _locate_calls(text: str) -> Iterator[_ParsedCall]:
    """Finds JSON objects that have a name and arguments, whichever tags surround them."""
    decoder = json.JSONDecoder()
    position = 0
    while opening := _OPENING.search(text, position):
        try:
            call, end = decoder.raw_decode(text, opening.start())
        except (RecursionError, ValueError):
            call, end = {}, 0
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None and text[: opening.start()].rstrip().endswith("<tool_call>"):
            arguments = {}  # the tag leaves no doubt that this is a call
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            yield _ParsedCall(call["name"], arguments, opening.start(), end)
            position = end
        else:
            position = opening.end()
