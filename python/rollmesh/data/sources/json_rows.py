"""Reads rows from JSON Lines, a JSON array of objects, or a sequence of indented objects."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmesh.data.columns import MAX_DEPTH, NumberedRows, RowValues
from rollmesh.data.sources import text
from rollmesh.errors import InputError

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it."
_HUGE_NUMBER = "has a number with thousands of digits. Put it in quotes."
_WINDOW_CHARACTERS = 2**16


def open_json(path: Path, encoding: str) -> tuple[str, NumberedRows]:
    """Returns the unit of the row numbers, "line" or "record", and the rows.

    The format is detected from the file's first characters, not from its extension.
    """
    rest = text.read_pieces(path, encoding)
    blank_lines = 0
    while (first := next(rest, "")).isspace():
        blank_lines += first.endswith("\n")
    pieces = itertools.chain(itertools.repeat("\n", blank_lines), [first], rest)
    if first.lstrip().startswith("[") or first.strip() == "{":
        return "record", _read_records(_Window(pieces, path))
    return "line", _read_lines(text.join_lines(pieces, path), path)


def parse_json(content: str) -> Any:
    """Parses JSON. Raises JSONDecodeError, or InputError for deep nesting or a huge number.

    The InputError's message starts with a verb, so the caller must put the location in front.
    """
    try:
        value = json.loads(content)
    except (RecursionError, ValueError) as error:
        raise _past_limit(error) from None
    _check_depth(value, content)
    return value


def parse_if_json(value: Any) -> Any:
    """Parses `value` if it is a string of valid JSON, and otherwise returns it unchanged."""
    if isinstance(value, str):
        try:
            return parse_json(value)
        except json.JSONDecodeError:
            return value
        except InputError as error:
            raise InputError(f"has JSON text that {error}") from None
    return value


def _past_limit(error: Exception) -> Exception:
    if isinstance(error, json.JSONDecodeError):
        return error
    return InputError(_TOO_DEEP if isinstance(error, RecursionError) else _HUGE_NUMBER)


def _check_depth(value: Any, content: str) -> None:
    if content.count("[") + content.count("{") <= MAX_DEPTH:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
    if level:
        raise InputError(_TOO_DEEP)


def _as_row(value: Any) -> RowValues:
    if not isinstance(value, dict):
        raise InputError('is not a JSON object. Write each row like {"prompt": "..."}.')
    return value


def _read_lines(lines: Iterator[str], path: Path) -> NumberedRows:
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        try:
            row = _as_row(parse_json(line.rstrip("\n")))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number} is not JSON: {error.msg.removesuffix(' at')} at column "
                f"{error.pos + 1} of {line.strip()[:40]!r}. Write one object per line, such as "
                '{"prompt": "..."}.'
            ) from None
        except InputError as error:
            raise InputError(f"{path}, line {number} {error}") from None
        yield number, row


def _read_records(window: "_Window") -> NumberedRows:
    is_array = window.take("[")
    has_more = not (is_array and window.take("]"))
    number = 0
    while has_more:
        number += 1
        yield number, window.take_row(number)
        if not is_array:
            has_more = window.has_text()
        elif not (has_more := window.take(",")) and not window.take("]"):
            raise window.fault("Expecting ',' or ']'")
    if window.has_text():
        raise window.fault("More text follows the array")


class _Window:
    """A sliding window over a JSON file's text, so a large array is never whole in memory."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces = pieces
        self._path = path
        self._text = ""
        self._at = 0
        self._lines_before = 0

    def has_text(self) -> bool:
        """Skips whitespace, and returns whether any text remains."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text):
                return True
            if not self._extend():
                return False

    def take(self, mark: str) -> bool:
        """Consumes the character `mark` if it comes next, and returns whether it did."""
        is_there = self.has_text() and self._text[self._at] == mark
        self._at += is_there
        return is_there

    def take_row(self, number: int) -> RowValues:
        self.has_text()
        while True:
            try:
                return self._decode_row(number)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only an error on the window's last line can be
                # caused by the window ending too early.
                may_be_cut = self._text.find("\n", error.pos) < 0
                if may_be_cut and len(self._text) - self._at > text.MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self._path}, record {number} is over {text.MAX_LINE_CHARACTERS:,} "
                        "characters, or is not JSON. Shorten or correct it."
                    ) from None
                offset = error.pos - self._at
                if not (may_be_cut and self._extend()):
                    self._at += offset
                    raise self.fault(error.msg.removesuffix(" at")) from None

    def fault(self, reason: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        found = self._text[self._at : self._at + 40].partition("\n")[0]
        return InputError(
            f"{self._path}, line {line} is not JSON: {reason} at "
            f"{repr(found) if found else 'the end'}. Correct it there."
        )

    def _decode_row(self, number: int) -> RowValues:
        try:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (RecursionError, ValueError) as error:
                raise _past_limit(error) from None
            _check_depth(value, self._text[self._at : end])
            self._at = end
            return _as_row(value)
        except InputError as error:
            raise InputError(f"{self._path}, record {number} {error}") from None

    def _extend(self) -> bool:
        """Drops the parsed text, and at least doubles the rest. Returns False at end of file."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts = [self._text[self._at :]]
        wanted = max(_WINDOW_CHARACTERS, len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
