"""Reads the body of a tool call: whole with transformers, and in part while it is streamed."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollmesh.data.chat.messages import name_tool
from rollmesh.data.chat.turn_formats import GEMMA_QUOTE, ArgumentTags, TurnFormat

# A response template needs an anchor, and this one never matches.
NO_ANCHOR = {"start_anchor_pattern": "(?!)"}
_OBJECT_START = re.compile(
    r'[\s\[,]*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OBJECT_END = re.compile(r'(?:\s*,\s*"id"\s*:\s*"[^"]*")?\s*\}')
_BARE_KEY = re.compile(r"(?<=[{,])\s*(\w+)\s*:")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, or the beginning of one


def find_json_end(text: str, start: int = 0) -> int | None:
    """Returns where the JSON value at `start` ends, or None if there is no complete one."""
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (RecursionError, ValueError):
        return None


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def load_arguments(text: str) -> dict[str, Any] | None:
    """Returns a call's arguments, or None unless they are an object in standard JSON."""
    try:
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (RecursionError, ValueError):
        return None
    return arguments if isinstance(arguments, dict) else None


class CallReader:
    def __init__(self, turn_format: TurnFormat, tools: Sequence[dict[str, Any]]) -> None:
        """`tools` give the types of arguments that the format writes as plain text."""
        self._format = turn_format
        self._tools: list[Any] = list(tools)
        self._pairs: dict[str, str] = {}  # the JSON of each tagged argument that has been read
        field: dict[str, Any] = {"content": "json"}
        if isinstance(tags := turn_format.arguments, ArgumentTags):
            self._pair_pattern = f"{tags.start_pattern}(?P<value>.*?){tags.end_pattern}"
            field = {"content": "xml-inline", "content_args": {"tag_pattern": self._pair_pattern}}
        elif turn_format.arguments == "gemma":
            field["content_args"] = {"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE] * 2]}
        if turn_format.name_pattern:
            field["open_pattern"] = rf"\A{turn_format.name_pattern}"
            field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
        self._template = NO_ANCHOR | {"fields": {"call": field}}

    def read(self, body: str, *, is_bare: bool) -> list[ToolCall]:
        """Returns the calls of a complete body, or none if it is malformed. Unless it `is_bare`,
        its markers leave no doubt that it is a call, so it may lack arguments."""
        parsed = self._parse(body)
        calls = [
            read_call(each, needs_arguments=is_bare)
            for each in (parsed if isinstance(parsed, list) else [parsed])
        ]
        if None in calls:
            return []
        # The text that a stream has begun must be the one that it finishes.
        streamed = self.read_beginning(body, is_complete=True)
        return [
            streamed[at] if at < len(streamed) and _is_same(streamed[at], call) else call
            for at, call in enumerate(filter(None, calls))
        ]

    def read_beginning(self, body: str, *, is_complete: bool = False) -> list[ToolCall]:
        """Returns the calls that a body has begun. More of the body only lengthens them."""
        if not self._format.name_pattern:
            return _read_objects(body)
        head = re.match(self._format.name_pattern, body, re.DOTALL)
        if not head or (head.end() == len(body) and not is_complete):
            return []
        rest = body[head.end() :]
        if isinstance(tags := self._format.arguments, ArgumentTags):
            pairs = self._read_tagged(tags, head, is_complete)
            arguments = "{" + ", ".join(pairs) + "}" * is_complete
        elif self._format.arguments == "gemma":
            arguments = _translate_gemma(rest, is_complete)
        else:
            rest = rest.lstrip()
            arguments = rest[: find_json_end(rest)]
        return [ToolCall(head["name"], arguments)]

    def _parse(self, body: str) -> Any:
        from transformers.utils.chat_parsing import parse_response

        try:
            return parse_response(body, self._template, prefix="", tools=self._tools).get("call")
        except (RecursionError, ValueError):
            return None

    def _read_tagged(self, tags: ArgumentTags, head: re.Match[str], is_complete: bool) -> list[str]:
        body, end, pairs = head.string, head.end(), []
        starts, ends = re.compile(tags.start_pattern), re.compile(tags.end_pattern)
        while start := starts.search(body, end):
            if not (closing := ends.search(body, start.end())):
                # The last characters may be the beginning of the closing tag.
                value = body[start.end() : -len(tags.after_value)]
                if not is_complete and self._is_string(head["name"], start["key"]):
                    pairs.append(f"{to_json(start['key'])}: {to_json(value)[:-1]}")
                break
            end = closing.end()
            alone = head[0] + body[start.start() : end]
            if alone not in self._pairs:
                self._pairs[alone] = to_json(self._parse(alone)["function"]["arguments"])[1:-1]
            pairs.append(self._pairs[alone])
        return pairs

    def _is_string(self, name: str, key: str) -> bool:
        value: Any = next((each for each in self._tools if name_tool(each) == name), None)
        for step in ("function", "parameters", "properties", key):
            value = value.get(step) if isinstance(value, dict) else None
        return isinstance(value, dict) and value.get("type") == "string" and "nullable" not in value


def read_call(parsed: Any, *, needs_arguments: bool = False) -> ToolCall | None:
    """Returns the call that a parsed value holds, or None if it holds none."""
    if isinstance(parsed, dict) and isinstance(parsed.get("function"), dict):
        parsed = parsed["function"]
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return None
    arguments = parsed.get("arguments", parsed.get("parameters", None if needs_arguments else {}))
    text = to_json(arguments)
    return None if load_arguments(text) is None else ToolCall(parsed["name"], text)


def _is_same(streamed: ToolCall, parsed: ToolCall) -> bool:
    return parsed == (streamed.name, to_json(load_arguments(streamed.arguments)))


def _read_objects(body: str) -> list[ToolCall]:
    calls, position = [], 0
    while head := _OBJECT_START.match(body, position):
        end = find_json_end(body, head.end())
        calls.append(ToolCall(head["name"], body[head.end() : end]))
        if end is None or not (closing := _OBJECT_END.match(body, end)):
            break
        position = closing.end()
    return calls


def _translate_gemma(arguments: str, is_complete: bool) -> str:
    """Turns bare keys and Gemma's quotes into JSON's."""
    *parts, last = arguments.split(GEMMA_QUOTE)
    text = "".join(
        to_json(part) if at % 2 else _BARE_KEY.sub(r'"\1":', part) for at, part in enumerate(parts)
    )
    if len(parts) % 2:  # the last characters may be the beginning of the closing quote
        return text + to_json(last[: -len(GEMMA_QUOTE)])[:-1]
    return text + (_BARE_KEY.sub(r'"\1":', last.rstrip()) if is_complete else "")
