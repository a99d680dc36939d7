"""Writes the grammar of a tool's arguments, in the syntax of the model's turn format."""

import json
import re
from typing import Any

from rollmesh.data.chat.call_reader import ANNOTATIONS, JSON_TYPES, Schema, list_alternatives
from rollmesh.data.chat.turn_formats import GEMMA_QUOTE, PYTHON_CONSTANTS, ArgumentTags, TurnFormat
from rollmesh.data.grammars.lark import LarkWriter, any_of, quote, write_regex
from rollmesh.errors import InputError

# The keywords that are enforced on values which are not written as JSON, beside those that
# `list_alternatives` resolves.
_ENFORCED = {
    "type", "const", "pattern", "minLength", "maxLength", "properties", "required",
    "additionalProperties", "items", "minItems", "maxItems",
}  # fmt: skip
_BARE_KEY = re.compile(r'(?! )[^<>{}\[\],:"\n]+(?<! )')


class ArgumentGrammar:
    def __init__(self, writer: LarkWriter, function: dict[str, Any]) -> None:
        """Unless the `function` is `strict`, a keyword that cannot be enforced is ignored."""
        self._writer, self._name = writer, function["name"]
        self._is_lenient = not function.get("strict")
        given = function.get("parameters") or {"properties": {}}
        self._root: Schema = given | {"type": "object"}
        if "properties" in given and not given.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            self._root.setdefault("additionalProperties", False)
        self._gemma_rules: dict[int, str] = {}  # by the identity of a schema within the root

    def write(self, turn_format: TurnFormat) -> str:
        if isinstance(tags := turn_format.arguments, ArgumentTags):
            return any_of(self._write_tagged(each, tags) for each in self._split(self._root))
        if turn_format.arguments == "gemma":
            return self._write_gemma(self._root)
        return self._write_json(self._root)

    def _write_json(self, schema: Schema) -> str:
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            # The schema becomes a document of its own, so the root moves into its definitions.
            document = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(document.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._writer.json(schema, is_lenient=self._is_lenient)

    def _write_tagged(self, schema: Schema, tags: ArgumentTags) -> str:
        self._check(schema)
        arguments = []
        for key, value in self._list_properties(schema).items():
            opening = self._writer.literal(tags.before_key + key + tags.before_value)
            values = (
                self._write_tagged_value(each, tags.after_value) for each in self._split(value)
            )
            argument = self._writer.rule(f"{opening} {any_of(values)}")
            arguments.append(argument if key in schema.get("required", ()) else f"{argument}?")
        return self._writer.rule(" ".join(arguments))

    def _write_tagged_value(self, schema: Schema, closing: str) -> str:
        if schema.get("type", "string") == "string":
            return self._write_string(schema, closing)
        return f"{self._write_bare_value(schema)} {self._writer.literal(closing)}"

    def _write_bare_value(self, schema: Schema) -> str:
        """Matches JSON, or the name that Python has for a constant."""
        names = [
            quote(name)
            for name, text in PYTHON_CONSTANTS.items()
            if JSON_TYPES[type(value := json.loads(text))] == schema["type"]
            and schema.get("const", value) == value
        ]
        return any_of([self._write_json(schema), *names])

    def _write_string(self, schema: Schema, closing: str) -> str:
        self._check(schema)
        if "const" in schema:
            return self._writer.literal(schema["const"] + closing)
        conditions = []
        if schema.keys() & {"minLength", "maxLength"}:
            lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            conditions.append(write_regex(f"(?s:.{{{lengths}}})"))
        if pattern := schema.get("pattern"):
            start = "" if pattern.startswith("^") else "(?s:.*)"
            has_end = pattern.endswith("$") and not pattern.endswith("\\$")
            end = "" if has_end else "(?s:.*)"
            bare = (pattern[:-1] if has_end else pattern).removeprefix("^")
            conditions.append(write_regex(f"{start}(?:{bare}){end}"))
        return self._writer.text_until(closing, conditions)

    def _write_gemma(self, schema: Any) -> str:
        # A schema may contain itself, as one of any type does in the items of its arrays.
        if id(schema) not in self._gemma_rules:
            self._gemma_rules[id(schema)] = name = self._writer.reserve()
            choices = [
                {"type": kind} | each
                for each in self._split(schema)
                for kind in ([each["type"]] if "type" in each else JSON_TYPES.values())
            ]
            self._writer.define(name, any_of(map(self._write_gemma_value, choices)))
        return self._gemma_rules[id(schema)]

    def _write_gemma_value(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return f"{self._writer.literal(GEMMA_QUOTE)} {self._write_string(schema, GEMMA_QUOTE)}"
        if schema["type"] not in ("array", "object"):
            return self._write_bare_value(schema)
        if "const" in schema:
            return self._writer.literal(_spell_gemma(schema["const"]))
        self._check(schema)
        if schema["type"] == "array":
            item = self._write_gemma(schema.get("items"))
            return f'"[" {_repeat(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        return f'"{{" {self._write_gemma_members(schema)} "}}"'

    def _write_gemma_members(self, schema: Schema) -> str:
        properties, others = self._list_properties(schema), schema.get("additionalProperties")
        if not properties and others is not False:
            return _repeat(
                self._writer.rule(f"/[0-9A-Za-z_]+:/ {self._write_gemma(others)}"), 0, None
            )
        # `first` matches the members from one on if none precedes them, and `later` if one does.
        first = later = ""
        for key in reversed(_sort_as_gemma(properties)):
            member = self._writer.rule(f"{quote(key + ':')} {self._write_gemma(properties[key])}")
            if key in schema.get("required", ()):
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first = f"{member} {later} | {first}" if first else f"({member} {later})?"
                later = f'("," {member})? {later}'
            first, later = self._writer.rule(first), self._writer.rule(later)
        return first

    def _split(self, schema: Any) -> list[Schema]:
        choices = list_alternatives(schema, self._root)
        if not choices or any("$ref" in each for each in choices):
            raise InputError(
                f"tool {self._name} has a value that nothing matches, or a `$ref` that cannot be "
                "followed. Correct its `parameters`."
            )
        return choices

    def _list_properties(self, schema: Schema) -> Schema:
        properties: Schema = {**schema.get("properties", {})}
        for key in schema.get("required", ()):
            properties.setdefault(key, schema.get("additionalProperties"))
        if odd := [key for key in properties if not _BARE_KEY.fullmatch(key)]:
            raise InputError(
                f"tool {self._name} has the key {odd[0][:64]!r}, which this model's format of "
                "calls cannot write. Rename it."
            )
        return {key: value for key, value in properties.items() if value is not False}

    def _check(self, schema: Schema) -> None:
        if not self._is_lenient and (unknown := schema.keys() - ANNOTATIONS - _ENFORCED):
            raise InputError(
                f"tool {self._name} is strict, but `{min(unknown)}` cannot be enforced in this "
                "model's format of calls. Remove that keyword, or `strict`."
            )


def _sort_as_gemma(members: dict[str, Any]) -> list[str]:
    """Returns the keys in the order of Gemma's chat template."""
    return sorted(members, key=str.lower)


def _spell_gemma(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell_gemma, value))}]"
    if isinstance(value, dict):
        members = (f"{key}:{_spell_gemma(value[key])}" for key in _sort_as_gemma(value))
        return f"{{{','.join(members)}}}"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


def _repeat(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    if most == 1:
        return item if least else f"{item}?"
    items = f'{item} ("," {item}){{{max(0, least - 1)},{most - 1 if most else ""}}}'
    return items if least else f"({items})?"
