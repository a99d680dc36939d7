"""Writes the grammar of a tool's arguments, in the syntax of the model's turn format."""

from typing import Any

from rollmesh.data.chat.turn_formats import GEMMA_QUOTE, ArgumentTags, TurnFormat
from rollmesh.data.grammars.lark import LarkWriter, any_of, quote, write_regex
from rollmesh.errors import InputError

Schema = dict[str, Any]
_DEFINITIONS = ("$defs", "definitions")
_SCALARS = ("integer", "number", "boolean", "null")
_NOTES = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema"}
# The keywords that are enforced on values which are not written as JSON.
_ENFORCED = {
    *_DEFINITIONS, "$ref", "anyOf", "type", "enum", "const", "pattern", "minLength", "maxLength",
    "properties", "required", "additionalProperties", "items", "minItems", "maxItems",
}  # fmt: skip


class ArgumentGrammar:
    def __init__(self, writer: LarkWriter, function: dict[str, Any]) -> None:
        """Unless the `function` is `strict`, a keyword that cannot be enforced is ignored."""
        self._writer, self._name = writer, function["name"]
        self._is_lenient = not function.get("strict")
        given = function.get("parameters") or {}
        self._root: Schema = {"additionalProperties": False, **given, "type": "object"}
        self._rules: dict[str, str] = {}  # by `$ref`
        self._open_references: set[str] = set()

    def write(self, turn_format: TurnFormat) -> str:
        if isinstance(tags := turn_format.arguments, ArgumentTags):
            return self._write_tagged(tags)
        if turn_format.arguments == "gemma":
            return self._write_gemma(self._root)
        return self._write_json(self._root)

    def _write_json(self, schema: Schema) -> str:
        shared = {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        return self._writer.json(shared | schema, is_lenient=self._is_lenient)

    def _write_tagged(self, tags: ArgumentTags) -> str:
        self._check(self._root)
        arguments = []
        for key, schema in self._root.get("properties", {}).items():
            opening = self._writer.literal(tags.before_key + key + tags.before_value)
            argument = f"{opening} {self._write_tagged_value(schema, tags.after_value)}"
            arguments.append(
                argument if key in self._root.get("required", ()) else f"({argument})?"
            )
        return " ".join(arguments)

    def _write_tagged_value(self, schema: Any, closing: str) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if (reference := schema.get("$ref")) and reference not in self._open_references:
            self._open_references.add(reference)
            written = self._write_tagged_value(self._resolve(reference), closing)
            self._open_references.remove(reference)
            return written
        if choices := _list_choices(schema):
            return any_of(self._write_tagged_value(each, closing) for each in choices)
        if schema.get("type", "string") == "string" and isinstance(schema.get("const", ""), str):
            return self._write_string(schema, closing)
        return f"{self._write_json(schema)} {self._writer.literal(closing)}"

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
            end = "" if pattern.endswith("$") else "(?s:.*)"
            bare = pattern.removeprefix("^").removesuffix("$")
            conditions.append(write_regex(f"{start}(?:{bare}){end}"))
        return self._writer.text_until(closing, conditions)

    def _write_gemma(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        # A value of any type refers to itself, as the items of an array do.
        is_open = not schema.keys() & {"type", "anyOf", "enum", "const"}
        if "$ref" in schema or is_open:
            reference = schema.get("$ref", "")
            if reference not in self._rules:
                self._rules[reference] = name = self._writer.reserve()
                every = {"type": ["string", "array", "object", *_SCALARS]}
                target = self._resolve(reference) if reference else every
                self._writer.define(name, self._write_gemma(target))
            return self._rules[reference]
        if choices := _list_choices(schema):
            return any_of(map(self._write_gemma, choices))
        if schema.get("type") == "string" or isinstance(schema.get("const"), str):
            return f"{self._writer.literal(GEMMA_QUOTE)} {self._write_string(schema, GEMMA_QUOTE)}"
        if schema.get("type") not in ("array", "object"):
            return self._write_json(schema)
        self._check(schema)
        if schema["type"] == "array":
            item = self._writer.rule(self._write_gemma(schema.get("items")))
            return f'"[" {_repeat(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        return f'"{{" {self._write_gemma_members(schema)} "}}"'

    def _write_gemma_members(self, schema: Schema) -> str:
        others = schema.get("additionalProperties")
        if not schema.get("properties") and others is not False:
            return _repeat(
                self._writer.rule(f"/[0-9A-Za-z_]+:/ {self._write_gemma(others)}"), 0, None
            )
        # `first` matches the members from one on if none precedes them, and `later` if one does.
        first = later = ""
        # Gemma's chat template sorts the keys.
        for key, value in sorted(schema.get("properties", {}).items(), reverse=True):
            member = self._writer.rule(f"{quote(key + ':')} {self._write_gemma(value)}")
            if key in schema.get("required", ()):
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first = f"{member} {later} | {first}" if first else f"({member} {later})?"
                later = f'("," {member})? {later}'
            first, later = self._writer.rule(first), self._writer.rule(later)
        return first

    def _resolve(self, reference: str) -> Any:
        value: Any = self._root
        for step in reference.split("/")[1:]:
            value = value.get(step) if isinstance(value, dict) else None
        if value is None or not reference.startswith("#"):
            raise InputError(f"tool {self._name} refers to {reference}, which it lacks. Define it.")
        return value

    def _check(self, schema: Schema) -> None:
        if not self._is_lenient and (unknown := schema.keys() - _NOTES - _ENFORCED):
            raise InputError(
                f"tool {self._name} is strict, but `{min(unknown)}` cannot be enforced in this "
                "model's format of calls. Remove that keyword, or `strict`."
            )


def _list_choices(schema: Schema) -> list[Any]:
    """Returns the alternatives of a schema that has several."""
    if "enum" in schema:
        return [{"const": each} for each in schema["enum"]]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": each} for each in schema["type"]]
    return list(schema.get("anyOf", ()))


def _repeat(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    if most == 1:
        return item if least else f"{item}?"
    items = f'{item} ("," {item}){{{max(0, least - 1)},{most - 1 if most else ""}}}'
    return items if least else f"({items})?"
