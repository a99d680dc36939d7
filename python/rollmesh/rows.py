"""What every kind of data has in common: numbered rows, their texts, and batches of them."""

import hashlib
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from rollmesh.data_files import Source, Values
from rollmesh.errors import InputError
from rollmesh.tokens import Messages

MAX_ROWS = 5_000_000
PROMPT_COLUMNS = ("prompt", "question", "problem")

_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_ROWS_AT_A_TIME = 1024

T = TypeVar("T")


class Rows(Generic[T]):
    def __init__(self, names: Sequence[str]) -> None:
        self.name = ", ".join(names)
        self.rows: list[T] = []
        self.warnings: list[str] = []
        self._read = 0
        self._digest = hashlib.sha256()

    @property
    def fingerprint(self) -> str:
        """Of what the model is given, in order."""
        return self._digest.hexdigest()

    def batches(self, size: int, shuffle_seed: str | None = None) -> Iterator[list[T]]:
        """One epoch. Its last batch may be short."""
        order = list(self.rows)
        if shuffle_seed is not None:
            random.Random(shuffle_seed).shuffle(order)
        for first in range(0, len(order), size):
            yield order[first : first + size]

    def _read_chunks(self, source: Source) -> Iterator[list[tuple[int, int, Values]]]:
        """Each row with its number, from 0 over all files, and its position in this one."""
        while chunk := list(itertools.islice(source.rows, _ROWS_AT_A_TIME)):
            first, self._read = self._read, self._read + len(chunk)
            if self._read > MAX_ROWS:
                raise InputError(f"{self.name} has over {MAX_ROWS:,} rows. Use a part of it.")
            yield [(number, *row) for number, row in enumerate(chunk, first)]


def find_column(values: Values, candidates: Sequence[str]) -> str | None:
    return next((name for name in candidates if name in values or look_up(values, name)), None)


def look_up(values: Values, name: str) -> Any:
    """A column, or with dots a key inside one."""
    if name in values:
        return values[name]
    outer, _, inner = name.partition(".")
    return look_up(values[outer], inner) if isinstance(values.get(outer), dict) else None


def read_text(values: Values, column: str, key: str = "prompt") -> str | Messages:
    text = look_up(values, column)
    if text is None and column not in values:
        raise InputError(
            f"there is no `{column}` column, only {', '.join(values) or 'an empty row'}. "
            f"Name the right one in `data.columns.{key}`."
        )
    if not text:
        raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
    if isinstance(text, str):
        if _PRINTED_MESSAGES.match(text):
            raise InputError(
                f"`{column}` is a list of messages printed as text. Save the rows as JSON "
                "Lines or Parquet, which keep lists."
            )
        return text
    if isinstance(text, list) and all(isinstance(message, dict) for message in text):
        messages = [_plain_message(message) for message in text]
        if all(map(_is_message, messages)):
            return messages
    raise InputError(
        f"`{column}` is neither text nor a list of messages. Write a string, or "
        '[{"role": "user", "content": "..."}].'
    )


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    # Parquet gives every message every key that any has.
    plain = {key: value for key, value in message.items() if value is not None}
    parts = plain.get("content")
    if isinstance(parts, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        plain["content"] = "".join(part["text"] for part in parts)
    return plain


def _is_message(value: dict[str, Any]) -> bool:
    if not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str) or bool(value.get("tool_calls"))


def as_chat(prompt: str | Messages, system: str | None) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]
