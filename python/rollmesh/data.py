"""A data file's rows as prompts, and the batches that a run takes from them."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.json_lines import read_objects
from rollmesh.recipe import Data
from rollmesh.tokens import Messages, Tokenizer

_ROWS_PER_ENCODING = 1024


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # from 0, in the file
    values: dict[str, Any]
    prompt: str | Messages
    ids: list[int]


class Dataset:
    """Every row is checked and encoded here, so that none can fail in the middle of a run."""

    def __init__(self, path: Path, settings: Data, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.path = path
        self.rows: dict[int, Row] = {}
        self.dropped = 0
        self.max_tokens = max_tokens
        self._settings = settings
        self._tokenizer = tokenizer
        lines = read_objects(path)
        while chunk := list(itertools.islice(lines, _ROWS_PER_ENCODING)):
            self._add(chunk)
        if self.dropped and not self.rows:
            raise InputError(
                f"{path}: every prompt is over the limit of {max_tokens} tokens. Shorten them, or "
                "make room with `data.max_prompt_tokens` or `sampling.max_new_tokens`."
            )
        if not self.rows:
            raise InputError(f'{path} has no rows. Write a line such as {{"prompt": "..."}}.')
        names = dict.fromkeys(name for row in self.rows.values() for name in row.values)
        self.columns = [name for name in names if name != "prompt"]
        self.longest_prompt = max(len(row.ids) for row in self.rows.values())

    def batches(self, size: int, shuffle_seed: str | None = None) -> Iterator[list[Row]]:
        """One epoch. Its last batch may be short."""
        order = list(self.rows.values())
        if shuffle_seed is not None:
            random.Random(shuffle_seed).shuffle(order)
        for first in range(0, len(order), size):
            yield order[first : first + size]

    def _add(self, lines: Sequence[tuple[int, dict[str, Any]]]) -> None:
        texts = []
        for number, values in lines:
            try:
                texts.append(self._prompt_text(values))
            except InputError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None
        for (number, values), ids in zip(lines, self._tokenizer.encode(texts), strict=True):
            if not ids:
                raise InputError(
                    f"{self.path}, line {number}: the prompt has no tokens. Remove the row."
                )
            if max(ids) >= self._tokenizer.vocabulary:
                raise InputError(
                    f"{self.path}, line {number}: the tokenizer gives id {max(ids)}, but the model "
                    f"has {self._tokenizer.vocabulary} ids. Use the model's own tokenizer."
                )
            if len(ids) > self.max_tokens:
                self.dropped += 1
                continue
            index = len(self.rows) + self.dropped
            self.rows[index] = Row(index, values, values[self._settings.columns.prompt], ids)

    def _prompt_text(self, values: dict[str, Any]) -> str:
        column = self._settings.columns.prompt
        if column not in values:
            raise InputError(
                f"there is no `{column}` column, only {', '.join(values) or 'an empty row'}. "
                "Name the prompt's column in `data.columns.prompt`."
            )
        prompt = values[column]
        if not prompt:
            raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
        if isinstance(prompt, str) and self._settings.chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and all(map(_is_message, prompt)):
            prompt = self._tokenizer.render(
                prompt, values.get("tools"), values.get("chat_template_kwargs")
            )
        if not isinstance(prompt, str):
            raise InputError(
                f"`{column}` is neither text nor a list of messages. Write a string, or "
                '[{"role": "user", "content": "..."}].'
            )
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise InputError(f"`{column}` holds half of a \\u escape pair. Remove it.") from None
        return prompt


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )
