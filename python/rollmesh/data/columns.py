"""Looks up a row's columns by name, loosely: `Final Answer` matches `final_answer`."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rollmesh.errors import InputError

# The deepest nesting of lists and objects in a row. Jinja, pickle and JSON recurse on each level.
MAX_DEPTH = 100

RowValues = dict[str, Any]
NumberedRows = Iterator[tuple[int, RowValues]]


class JsonObject(dict[str, Any]):
    """An object that Arrow stored as JSON text, so its nulls are real and must be kept."""


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalises a column name: lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def match_name(names: Collection[str], wanted: str) -> str | None:
    """Returns the name that equals `wanted`, or else the one with the same `plain_name`."""
    if wanted in names:
        return wanted
    plain = plain_name(wanted)
    matches = [name for name in names if plain_name(name) == plain]
    if len(matches) > 1:
        raise InputError(
            f"both `{matches[0]}` and `{matches[1]}` could be the column `{wanted}`. Rename one."
        )
    return matches[0] if matches else None


def look_up(values: Mapping[str, Any], name: str) -> Any:
    """Returns a column's value, or None. A dotted name selects a key inside a column."""
    if (column := match_name(values, name)) is not None:
        return values[column]
    outer, dot, inner = name.partition(".")
    nested = look_up(values, outer) if dot else None
    return look_up(nested, inner) if isinstance(nested, dict) else None


def find_column(values: Mapping[str, Any], candidates: Sequence[str]) -> str | None:
    """Returns the row's name for the first candidate that it has. Exact matches come first."""
    for name in candidates:
        if name in values or ("." in name and look_up(values, name) is not None):
            return name
    return next(filter(None, (match_name(values, name) for name in candidates)), None)
