"""Reads the body of a tool call, whole or while it is streamed, with its arguments as JSON."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollmesh.data.chat.messages import name_tool
from rollmesh.data.chat.turn_formats import GEMMA_QUOTE, PYTHON_CONSTANTS, ArgumentTags, TurnFormat

Schema = dict[str, Any]
# The keywords of a JSON schema that restrict no value.
ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment",
    "$defs", "definitions",
}  # fmt: skip
JSON_TYPES = {
    str: "string", list: "array", dict: "object", int: "integer", float: "number", bool: "boolean",
    type(None): "null",
}  # fmt: skip
_OBJECT_START = re.compile(
    r'[\s\[,]*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OBJECT_END = re.compile(r'(?:\s*,\s*"id"\s*:\s*"[^"]*")?\s*\}')
_GEMMA_WORD = re.compile(r'(?P<quoted>"(?:[^"\\]|\\.)*"?)|(?P<word>[^"{}\[\],:]+)(?P<colon>:)?')
# JSON that is only cut off fails at most this far before its end, as in a pair of \u escapes.
_LONGEST_JSON_ATOM = 12
# These bound the time and the memory that splitting one schema takes.
_MOST_SPLITS = 512
_MOST_KEYWORDS = 64


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, or the beginning of one


def find_json_end(text: str, start: int = 0) -> int | None:
    """Returns where the JSON value at `start` ends or has a fault, or None if more text may yet
    complete it."""
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_JSON_ATOM >= len(text)
        return None if is_cut else error.pos
    except (RecursionError, ValueError):
        return len(text)


def load_arguments(text: str) -> dict[str, Any] | None:
    """Returns a call's arguments, or None unless they are an object in standard JSON."""
    try:
        arguments = _load_json(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def read_call(parsed: Any, *, needs_arguments: bool = False) -> ToolCall | None:
    """Returns the call that a parsed value holds, or None if it holds none."""
    if isinstance(parsed, dict) and isinstance(parsed.get("function"), dict):
        parsed = parsed["function"]
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return None
    arguments = parsed.get("arguments", parsed.get("parameters", None if needs_arguments else {}))
    text = _to_json(arguments)
    return None if load_arguments(text) is None else ToolCall(parsed["name"], text)


def list_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Splits a schema into ones that have at most one type each, by following its unions and its
    references into `root`. Those that `root` lacks are kept, as are any past the limits."""
    found: list[Schema] = []
    pending, followed, splits = [schema], set(), 0
    while pending:
        each = pending.pop()
        each = each if isinstance(each, dict) else {}
        reference, types = each.get("$ref"), each.get("type")
        splits += 1
        if splits > _MOST_SPLITS or len(each) > _MOST_KEYWORDS:
            found.append(each)
        elif "const" in each or isinstance(each.get("enum"), list):
            values = [each["const"]] if "const" in each else each["enum"]
            found += [{"type": JSON_TYPES.get(type(value)), "const": value} for value in values]
        elif (target := _resolve(reference, root)) is not None:
            if reference not in followed:
                followed.add(reference)
                pending.append(_narrow(each, "$ref", target))
        elif isinstance(each.get("anyOf"), list):
            pending += [_narrow(each, "anyOf", choice) for choice in reversed(each["anyOf"])]
        elif isinstance(each.get("allOf"), list) and len(each["allOf"]) == 1:
            pending.append(_narrow(each, "allOf", each["allOf"][0]))
        elif not types and each.keys() & {"properties", "items"}:
            found.append(each | {"type": "object" if "properties" in each else "array"})
        elif isinstance(types, list):
            found += [each | {"type": name} for name in JSON_TYPES.values() if name in types]
        else:
            found.append(each)
    return found


class CallReader:
    def __init__(self, turn_format: TurnFormat, tools: Sequence[dict[str, Any]]) -> None:
        """`tools` give the types of arguments that the format writes as plain text."""
        self._format, self._tools = turn_format, tools
        self._types: dict[tuple[str, str], set[str]] = {}  # by the tool's name and the key

    def read(self, body: str, *, is_bare: bool, is_closed: bool) -> list[ToolCall]:
        """Returns the calls of a body that has ended, or none if it is malformed or cut off.

        Unless it `is_bare`, its markers leave no doubt that it is a call, so it may lack arguments.
        It `is_closed` if a closing marker has followed it.
        """
        if not self._format.name_pattern:
            return _read_objects(body, is_bare)
        call = self._read_named(body, has_ended=True, is_closed=is_closed)
        return [call] if call and load_arguments(call.arguments) is not None else []

    def read_beginning(self, body: str) -> list[ToolCall]:
        """Returns the calls that a body has begun. More of the body only lengthens them."""
        if not self._format.name_pattern:
            return _begin_objects(body)
        call = self._read_named(body, has_ended=False, is_closed=False)
        return [call] if call else []

    def _read_named(self, body: str, *, has_ended: bool, is_closed: bool) -> ToolCall | None:
        head = re.match(self._format.name_pattern or "", body, re.DOTALL)
        if not head or (head.end() == len(body) and not has_ended):
            return None
        name, rest = head["name"], body[head.end() :].lstrip()
        if isinstance(tags := self._format.arguments, ArgumentTags):
            return ToolCall(name, self._translate_tags(tags, name, rest, is_closed))
        if not rest.startswith("{"):
            return None
        if self._format.arguments == "gemma":
            return ToolCall(name, _translate_gemma(rest, has_ended))
        return ToolCall(name, rest.rstrip() if has_ended else rest[: find_json_end(rest)])

    def _translate_tags(self, tags: ArgumentTags, name: str, text: str, is_closed: bool) -> str:
        starts, ends = re.compile(rf"\s*{tags.start_pattern}"), re.compile(tags.end_pattern)
        position, members = 0, []
        while start := starts.match(text, position):
            key, types = _to_json(start["key"]), self._find_types(name, start["key"])
            # A string inside a JSON value may hold the closing tag.
            earliest = start.end() if "string" in types else _skip_json(text, start.end())
            if not (end := ends.search(text, earliest)):
                if types == {"string"}:
                    # The last characters may be the beginning of the closing tag.
                    value = text[start.end() : -len(tags.after_value)]
                    members.append(f"{key}: {_to_json(value)[:-1]}")
                break
            members.append(f"{key}: {_to_json(_cast(text[start.end() : end.start()], types))}")
            position = end.end()
        rest = text[position:].strip()
        is_complete = rest == tags.after_all if rest else is_closed
        return "{" + ", ".join(members) + "}" * is_complete

    def _find_types(self, name: str, key: str) -> set[str]:
        """Returns the JSON types that an argument may have."""
        if (name, key) not in self._types:
            tool = next((each for each in self._tools if name_tool(each) == name), {})
            root: Any = (tool.get("function") or tool).get("parameters")
            choices = [
                choice
                for each in list_alternatives(root, root)
                if isinstance(properties := each.get("properties"), dict) and key in properties
                for choice in list_alternatives(properties[key], root)
            ]
            types = {str(each.get("type")) for each in choices}
            types |= {"null" for each in choices if each.get("nullable")}
            every = set(JSON_TYPES.values())
            self._types[name, key] = types if types and types <= every else every
        return self._types[name, key]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _load_json(text: str) -> Any:
    """Raises a ValueError unless the value can be written again as standard JSON in UTF-8."""
    most = sys.float_info.max  # a grammar allows any exponent, so 1e999 must not be infinite
    try:
        value = json.loads(text, parse_float=lambda digits: max(-most, min(float(digits), most)))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return value


def _skip_json(text: str, start: int) -> int:
    """Skips the JSON array or object at `start`, or as much as there is, unless it has a fault."""
    if not text.startswith(("[", "{"), start):
        return start
    end = find_json_end(text, start)
    return len(text) if end is None else end if text[end - 1] in "]}" else start


def _resolve(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    value: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(value, list):
            value = {str(at): item for at, item in enumerate(value)}
        step = step.replace("~1", "/").replace("~0", "~")
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _narrow(schema: Schema, keyword: str, choice: Any) -> Schema:
    """Returns `schema` with `choice` in place of its `keyword`."""
    rest = {key: value for key, value in schema.items() if key != keyword}
    given: Schema = choice if isinstance(choice, dict) else {}
    if any(rest[key] != given[key] for key in rest.keys() & given.keys() - ANNOTATIONS):
        return rest | given | {"allOf": [rest, given]}
    return rest | given


def _cast(text: str, types: set[str]) -> Any:
    """Returns the value of an argument that is written without quotes."""
    try:
        value = _load_json(PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    found = JSON_TYPES[type(value)]
    fits = found in types or (found == "integer" and "number" in types)
    return value if "string" not in types or (fits and found != "string") else text


def _read_objects(body: str, is_bare: bool) -> list[ToolCall]:
    try:
        parsed = _load_json(body.strip())
    except ValueError:
        return []
    objects = parsed if isinstance(parsed, list) else [parsed]
    calls = [call for each in objects if (call := read_call(each, needs_arguments=is_bare))]
    if len(calls) < len(objects):
        return []
    # The text that a stream has begun must be the one that it finishes.
    for at, (begun, call) in enumerate(zip(_begin_objects(body), calls, strict=False)):
        if call == (begun.name, _to_json(load_arguments(begun.arguments))):
            calls[at] = begun
    return calls


def _begin_objects(body: str) -> list[ToolCall]:
    calls, position = [], 0
    while head := _OBJECT_START.match(body, position):
        end = find_json_end(body, head.end())
        calls.append(ToolCall(head["name"], body[head.end() : end]))
        if end is None or not (closing := _OBJECT_END.match(body, end)):
            break
        position = closing.end()
    return calls


def _translate_gemma(arguments: str, has_ended: bool) -> str:
    """Turns bare keys and Gemma's quotes into JSON's."""
    *parts, last = arguments.split(GEMMA_QUOTE)
    text = "".join(
        _to_json(part) if at % 2 else _GEMMA_WORD.sub(_translate_word, part)
        for at, part in enumerate(parts)
    )
    if len(parts) % 2:  # the last characters may be the beginning of the closing quote
        return text + _to_json(last[: -len(GEMMA_QUOTE)])[:-1]
    return text + (_GEMMA_WORD.sub(_translate_word, last.rstrip()) if has_ended else "")


def _translate_word(match: re.Match[str]) -> str:
    if match["quoted"] or not (word := match["word"].strip()):
        return match[0]
    return f"{_to_json(word)}:" if match["colon"] else PYTHON_CONSTANTS.get(word, word)
