"""Reads a recipe from a YAML file and `key=value` overrides, and writes one back as YAML."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from pydantic import JsonValue

from rollmesh.config.fields import Text, Tree, list_keys
from rollmesh.config.objects import find_descriptions
from rollmesh.config.paths import FUNCTION_SECTIONS, anchor_paths
from rollmesh.config.recipe import Recipe
from rollmesh.config.validation import validate, without_nulls
from rollmesh.errors import InputError, secrets

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 100

# These keys never hold a list, so an override's leading bracket or brace is part of its text.
_TEXT_KEYS = {key for key, field in list_keys(Recipe) if field.annotation == Text | None}
# The schema would take an unquoted `false` under these keys for text.
_TEXT_OR_FALSE_KEYS = {
    key for key, field in list_keys(Recipe) if field.annotation == Text | Literal[False] | None
}
# The values under these keys have no schema, so their types come from how they are written.
_UNTYPED = {
    key.rpartition(".")[2]
    for key, field in list_keys(Recipe)
    if dict[str, JsonValue] in (field.annotation, *get_args(field.annotation))
}
_SWITCH_WORDS = ("yes", "no", "on", "off")


def load_recipe(
    file: str | os.PathLike[str], overrides: Sequence[str] = (), *, to_plan: bool = False
) -> Recipe:
    """Reads a recipe file, applies the `key=value` overrides, and validates the result.

    Paths in the file are relative to its folder, and those in overrides to the working directory.
    With `to_plan`, the recipe may lack what `rollmesh plan` does not need, such as its secrets.
    """
    path = Path(file)
    tree = read_yaml(path, "recipe")
    tree.setdefault("output", f"runs/{path.stem}")
    anchor_paths(tree, path.resolve().parent)
    for override in overrides:
        change = _parse_override(override)
        anchor_paths(change, Path.cwd())
        if change.keys() & {"steps", "epochs"} and None not in change.values():
            tree.update(steps=None, epochs=None)
        _merge(tree, change)
    if not to_plan and (key := next(secrets.find_placeholders(tree), None)):
        raise InputError(
            f"{path}: `{key}` was not stored, since it is a secret. Give it again, such as "
            f"{key}=..."
        )
    if to_plan and isinstance(sizes := tree.get("plan"), dict) and sizes.get("prompt_tokens"):
        tree = _with_placeholders(tree, sizes.get("completion_tokens"))
    elif key := next(find_descriptions(tree), None):
        raise InputError(
            f"{path}: `{key}` was a Python object, which a run does not store. Run the program "
            f"that made this run again, or give a replacement, such as {key}=..."
        )
    return validate(Recipe, tree, str(path), [each.partition("=")[0] for each in overrides])


def _with_placeholders(tree: Tree, completion_tokens: object) -> Tree:
    """Fills in the required keys that planning from `plan.prompt_tokens` never reads. Unless the
    recipe sets `sampling.max_new_tokens`, `completion_tokens` becomes that limit."""
    filled: Tree = {"data": {"train": "unread"}, "reward": "exact_match"}
    if completion_tokens:
        filled["sampling"] = {"max_new_tokens": completion_tokens}
    _merge(filled, without_nulls(tree))
    return filled


def read_yaml(path: Path, kind: str) -> Tree:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML {kind}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Give the path of a YAML {kind}.")
    tree = _parse_yaml(content, str(path))
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} holds no settings. Write `key: value` lines, such as `model: ...`."
        )
    return tree


def _parse_yaml(content: bytes | str, place: str, keys: tuple[str, ...] = ()) -> Any:
    try:
        return _convert(yaml.compose(content, yaml.SafeLoader), iter(range(MAX_VALUES)), keys)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        buffer = (error.problem_mark and error.problem_mark.buffer) or ""
        if space := re.search(r"(:|^ *)\xa0", buffer, re.MULTILINE):
            number = buffer.count("\n", 0, space.end()) + 1
            raise InputError(
                f"{place}, line {number} has a no-break space. Type a plain space in its place."
            ) from None
        # The parser would quote such a value, which may be a secret.
        if "alias" in f"{error.context} {error.problem}":
            raise InputError(f"{place}{line}: a value starts with `*`. Put it in quotes.") from None
        raise InputError(f"{place}{line}: {error.problem}. Correct the YAML there.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{place} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except (RecursionError, StopIteration):
        raise InputError(
            f"{place} has over {MAX_VALUES:,} values, or nests too deeply (over {MAX_DEPTH} "
            "levels). Simplify it."
        ) from None


def _convert(
    node: yaml.Node | None, value_budget: Iterator[int], keys: tuple[str, ...], depth: int = 0
) -> Any:
    """Converts a YAML node to dicts, lists and scalars.

    The values of typed settings stay text for the schema to convert, since PyYAML would read `1e-6`
    as a string and `no` as a boolean.
    """
    next(value_budget)  # aliases can make a small file expand without limit
    if depth > MAX_DEPTH:
        raise RecursionError
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        items = [_convert(item, value_budget, keys, depth + 1) for item in node.value]
        # YAML reads an unquoted token such as [EOS] as a list, so turn it back into text.
        is_token = keys == ("eos_token",) and node.flow_style and len(items) == 1
        return f"[{items[0]}]" if is_token else items
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _read_unquoted(node.value, keys)
    tree: Tree = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key is not a word", problem_mark=key.start_mark)
        if key.value in tree:
            raise yaml.MarkedYAMLError(
                problem=f"`{key.value}` is set twice", problem_mark=key.start_mark
            )
        tree[key.value] = _convert(value, value_budget, (*keys, key.value), depth + 1)
    return tree


def _read_unquoted(text: str, keys: tuple[str, ...]) -> Any:
    if keys[:1] == ("chat_template_kwargs",) and text.lower() in _SWITCH_WORDS:
        # The text `no` would be true in a template, as any non-empty text is.
        raise InputError(f"`{'.'.join(keys)}` is {text}. Write true or false, or put it in quotes.")
    if ".".join(keys) in _TEXT_OR_FALSE_KEYS and _guess_type(text) is False:
        return False
    return _guess_type(text) if any(key in _UNTYPED for key in keys) else text


def _guess_type(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False", "TRUE", "FALSE") else text)
    except (RecursionError, ValueError):
        return text


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    place = f"`{secrets.hide_setting(override)}`"
    if not equals or not key:
        raise InputError(f"{place} is not a setting. Write key=value, such as optimizer.lr=1e-5.")
    keys = tuple(key.split("."))
    if len(keys) > MAX_DEPTH:
        raise InputError(f"{place} has over {MAX_DEPTH} parts. Write key=value.")
    # Only lists, mappings, quoted strings and null are parsed as YAML, so `#` starts no comment.
    openings = "\"'" if key in _TEXT_KEYS else "\"'[{"
    is_yaml = text in ("", "null") or text[0] in openings
    change = _parse_yaml(text, place, keys) if is_yaml else _read_unquoted(text, keys)
    for part in reversed(keys):
        change = {part: change}
    return dict(change)


def _merge(tree: Tree, change: Tree) -> None:
    for key, value in change.items():
        if key in FUNCTION_SECTIONS and isinstance(value, dict) and isinstance(tree.get(key), str):
            tree[key] = {"function": tree[key]}  # so that reward.timeout=5 keeps the function
        if key == "reward" and isinstance(value, dict) and "model" in value:
            value = {"function": None} | value
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes text such as `1e3`, which `load_recipe` could read as a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_misread = _guess_type(text) != text or text.lower() in _SWITCH_WORDS
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if is_misread else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_recipe(recipe: Recipe, *, continues_adapter: bool = False) -> str:
    """Returns YAML with every default filled in. `load_recipe` reads it back to an equal recipe,
    unless that has secrets or Python objects."""
    tree = secrets.redact(recipe.model_dump(mode="json"))
    if continues_adapter and recipe.lora:  # the adapter supplies the keys that are unset
        tree["lora"] = recipe.lora.model_dump(mode="json", exclude_unset=True)
    tree["workers"] = tree["workers"] or "auto"
    tree["placement"] = without_nulls(tree["placement"], "placement.") or "auto"
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
