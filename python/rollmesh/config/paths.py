"""Tells paths from hub names and template source in settings, and makes the paths absolute."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollmesh.config.fields import PathKind, Tree, find_markers, is_grammar_text
from rollmesh.config.recipe import Recipe

TEXT_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
BINARY_ENDINGS = (".parquet", ".arrow", ".feather")
ENDINGS = (*TEXT_ENDINGS, *BINARY_ENDINGS)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_FILE_ENDINGS = (*ENDINGS, *COMPRESSIONS, ".xlsx", ".zip", ".jinja", ".jinja2", ".j2")

PATH_KEYS = find_markers(Recipe, PathKind)
# Each of these sections may be written as its `function` alone.
FUNCTION_SECTIONS = [
    key.removesuffix(".function") for key in PATH_KEYS if key.endswith(".function")
]


def has_wildcard(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def anchor_paths(tree: Tree, base: Path) -> None:
    """Makes the paths among the settings absolute, in place. Hub names stay as they are."""

    def anchor(text: str) -> str:
        # Links are not resolved: a file in a hub cache links to a name with no extension.
        return os.path.abspath(base / os.path.expanduser(text))

    def anchor_unless_on_hub(name: str) -> str:
        is_path = (
            name.startswith((".", "~"))
            or name.count("/") > 1
            or name.lower().endswith(_FILE_ENDINGS)
            or has_wildcard(name)
        )
        return anchor(name) if name and (is_path or os.path.exists(base / name)) else name

    def anchor_template(value: str) -> str:
        return value if is_jinja(value) else anchor_unless_on_hub(value)

    def anchor_function(name: str) -> str:
        source, colon, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
        return f"{anchor(source)}{colon}{function}" if source.endswith(".py") else name

    anchors = {
        PathKind.LOCAL: anchor,
        PathKind.LOCAL_OR_HUB: anchor_unless_on_hub,
        PathKind.TEMPLATE: anchor_template,
        PathKind.GRAMMAR: lambda text: text if is_grammar_text(text) else anchor(text),
        PathKind.FUNCTION: anchor_function,
    }
    for key, kind in PATH_KEYS.items():
        _edit(tree, key.split("."), anchors[kind])
    for section in FUNCTION_SECTIONS:
        _edit(tree, [section], anchor_function)


def _edit(value: Any, key: Sequence[str], change: Callable[[str], str]) -> Any:
    """Applies `change` to each string under the key, also inside lists. Other values are kept."""
    if isinstance(value, list):
        return [_edit(item, key, change) for item in value]
    if isinstance(value, dict) and key and key[0] in value:
        value[key[0]] = _edit(value[key[0]], key[1:], change)
    return change(value) if isinstance(value, str) and not key else value
