"""Finds a row's columns by name. `Final Answer` answers to `final_answer`, in every format."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rollmesh.errors import InputError

# Of lists and objects within a row. Templates, pickle and JSON all recurse on each level.
MAX_DEPTH = 100

RowValues = dict[str, Any]
NumberedRows = Iterator[tuple[int, RowValues]]


class JsonObject(dict[str, Any]):
    """An object that a table stored as JSON. Its nulls were written, and not filled in."""


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """What names have in common that differ only in case, or in how their words are parted."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def match_name(names: Collection[str], wanted: str) -> str | None:
    """The one of the names that is `wanted`, or else that differs from it in case or spaces."""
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
    """A column's value, or with dots that of a key inside a column. None if there is none."""
    if (column := match_name(values, name)) is not None:
        return values[column]
    outer, dot, inner = name.partition(".")
    nested = look_up(values, outer) if dot else None
    return look_up(nested, inner) if isinstance(nested, dict) else None


def find_column(values: Mapping[str, Any], candidates: Sequence[str]) -> str | None:
    """The first candidate that the row has, as the row spells it. Exact spellings come first."""
    for name in candidates:
        if name in values or ("." in name and look_up(values, name) is not None):
            return name
    return next(filter(None, (match_name(values, name) for name in candidates)), None)
