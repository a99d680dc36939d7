"""Reads and writes a run's logs, which are JSON Lines."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError


def _parse(line: bytes, path: Path, number: int) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {number} is not a JSON object. Restore the file.")
    return value


def to_json(entry: Mapping[str, object]) -> str:
    """Returns one line of JSON. JSON has no NaN or infinity, so those values become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in entry.items()
    }
    return json.dumps(finite, allow_nan=False)


def to_json_lines(entries: Iterable[Mapping[str, object]]) -> str:
    return "".join(f"{to_json(entry)}\n" for entry in entries)


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a log's entries. A missing file has none, and a line cut by a crash is skipped."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                yield _parse(line, path, number)
