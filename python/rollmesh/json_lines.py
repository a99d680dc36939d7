"""Reading and writing JSON Lines."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError

MAX_LINE_BYTES = 2**24


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the number of each line that is not blank, from 1, and its object."""
    try:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")
            for number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(
                        f"{path}, line {number} is over {MAX_LINE_BYTES:,} bytes. Shorten the row."
                    )
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, _parse(line, path, number)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a JSON Lines file.") from None


def _parse(line: bytes, path: Path, number: int) -> dict[str, Any]:
    remedy = 'Write one object per line, such as {"prompt": "..."}.'
    try:
        value = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError:
        fault, remedy = "is not UTF-8 text", "Save the file as UTF-8."
    except json.JSONDecodeError as error:
        fault = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (RecursionError, ValueError):
        fault = "is nested too deeply, or has a huge number"
    else:
        if isinstance(value, dict):
            return value
        fault = "is not a JSON object"
    raise InputError(f"{path}, line {number} {fault}. {remedy}")


def to_json(entry: Mapping[str, object]) -> str:
    """One line. JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in entry.items()
    }
    return json.dumps(finite, allow_nan=False)


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """A log of ours, which may be absent, or end in half a line after a crash."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                yield _parse(line, path, number)


def append_objects(path: Path, entries: Iterable[Mapping[str, object]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(f"{to_json(entry)}\n" for entry in entries))
