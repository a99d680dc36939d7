"""Rows as prompts, and the batches that a run takes from them."""

import bisect
import hashlib
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rollmesh.data_files import Source, Values, open_sources
from rollmesh.errors import InputError
from rollmesh.recipe import Data
from rollmesh.tokens import Messages, Tokenizer

MAX_ROWS = 5_000_000

_PROMPT_COLUMNS = ("prompt", "question", "problem")
_ANSWER_COLUMNS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_ROWS_AT_A_TIME = 1024
# Past this many rows, a prompt is encoded at load only if its size says that it could be too long.
_ROWS_MEASURED_EXACTLY = 10_000


class Row(NamedTuple):
    number: int  # from 0, over all files
    source: Source
    position: int  # in its source, for messages
    values: Values
    prompt: str | Messages


class Dataset:
    """Every row is checked and rendered here, so that none fails in the middle of a run."""

    def __init__(
        self,
        names: Sequence[str],
        split: str,
        settings: Data,
        tokenizer: Tokenizer,
        max_tokens: int,
    ) -> None:
        self.name = ", ".join(names)
        self.max_tokens = max_tokens
        self.rows: list[Row] = []
        self.dropped = 0
        self.longest_prompt = 0  # in tokens; an upper bound for a large file
        self._settings = settings
        self._tokenizer = tokenizer
        self._digest = hashlib.sha256()
        self._columns: dict[str, None] = {}
        chosen = settings.columns.prompt
        candidates = (chosen,) if chosen else _PROMPT_COLUMNS
        for source in open_sources(names, settings.subset, split, candidates):
            self._add_source(source, candidates)
        if self.dropped and not self.rows:
            raise InputError(
                f"{self.name}: every prompt is over the limit of {max_tokens} tokens. Shorten "
                "them, "
                "or make room with `data.max_prompt_tokens` or `sampling.max_new_tokens`."
            )
        if not self.rows:
            raise InputError(f"{self.name} has no rows. Add some.")
        self.columns = [name for name in self._columns if name != "prompt"]
        if settings.columns.answer:
            self.require_answers("the recipe")

    @property
    def fingerprint(self) -> str:
        """Of the rendered prompts, in order."""
        return self._digest.hexdigest()

    def find(self, number: int) -> Row:
        return self.rows[bisect.bisect_left(self.rows, number, key=lambda row: row.number)]

    def place(self, row: Row) -> str:
        return _place(row.source, row.position)

    def answer(self, row: Row) -> Any:
        chosen = self._settings.columns.answer
        answers = (
            _look_up(row.values, name) for name in ((chosen,) if chosen else _ANSWER_COLUMNS)
        )
        return next((answer for answer in answers if answer is not None), None)

    def require_answers(self, user: str) -> None:
        if row := next((row for row in self.rows if self.answer(row) is None), None):
            raise InputError(
                f"{self.place(row)} has no `{self._settings.columns.answer or 'answer'}`, "
                f"which {user} "
                f"needs. Fill it in, or name one of {', '.join(row.values)} in "
                "`data.columns.answer`."
            )

    def batches(self, size: int, shuffle_seed: str | None = None) -> Iterator[list[Row]]:
        """One epoch. Its last batch may be short."""
        order = list(self.rows)
        if shuffle_seed is not None:
            random.Random(shuffle_seed).shuffle(order)
        for first in range(0, len(order), size):
            yield order[first : first + size]

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        return self._encode(rows, self._render(rows))

    def _add_source(self, source: Source, candidates: Sequence[str]) -> None:
        column = ""
        while chunk := list(itertools.islice(source.rows, _ROWS_AT_A_TIME)):
            first = len(self.rows) + self.dropped
            if first + len(chunk) > MAX_ROWS:
                raise InputError(f"{self.name} has over {MAX_ROWS:,} rows. Use a part of it.")
            present = (
                name for name in candidates if name in chunk[0][1] or _look_up(chunk[0][1], name)
            )
            column = column or next(present, candidates[0])
            rows = []
            for number, (position, values) in enumerate(chunk, first):
                try:
                    rows.append(Row(number, source, position, values, _read_prompt(values, column)))
                except InputError as error:
                    raise InputError(f"{_place(source, position)}: {error}") from None
            self._columns |= dict.fromkeys(name for row in rows for name in row.values)
            self._keep_those_that_fit(rows)

    def _keep_those_that_fit(self, rows: Sequence[Row]) -> None:
        texts = self._render(rows)
        lengths = []
        for row, text in zip(rows, texts, strict=True):
            try:
                content = text.encode()
            except UnicodeEncodeError:
                raise InputError(
                    f"{self.place(row)}: the prompt holds half of a \\u escape pair. Remove it."
                ) from None
            self._digest.update(content + b"\0")
            lengths.append(
                len(content) + 2
            )  # a token is a byte or more; then BOS and a leading space
        unsure = [
            index
            for index, row in enumerate(rows)
            if row.number < _ROWS_MEASURED_EXACTLY or lengths[index] > self.max_tokens
        ]
        encoded = self._encode(
            [rows[index] for index in unsure], [texts[index] for index in unsure]
        )
        for index, ids in zip(unsure, encoded, strict=True):
            lengths[index] = len(ids)
        for row, length in zip(rows, lengths, strict=True):
            if length > self.max_tokens:
                self.dropped += 1
            else:
                self.rows.append(row)
                self.longest_prompt = max(self.longest_prompt, length)

    def _messages(self, prompt: str | Messages) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._settings.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._settings.system}, *messages]

    def _render(self, rows: Sequence[Row]) -> list[str]:
        wraps = self._settings.chat or self._settings.system is not None

        def template_arguments(row: Row) -> tuple[Any, Any, bool] | None:
            if isinstance(row.prompt, str) and not wraps:
                return None
            has_begun = not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant"
            return row.values.get("tools"), row.values.get("chat_template_kwargs"), has_begun

        # Many at a time, since a call costs several times what a rendering does.
        texts: list[str] = []
        for arguments, alike in itertools.groupby(rows, template_arguments):
            if arguments is None:
                texts.extend(str(row.prompt) for row in alike)
            else:
                texts.extend(self._render_chats(list(alike), *arguments))
        return texts

    def _render_chats(
        self, rows: Sequence[Row], tools: Any, variables: Any, has_begun: bool
    ) -> list[str]:
        try:
            return self._tokenizer.render(
                [self._messages(row.prompt) for row in rows], tools, variables, has_begun
            )
        except InputError as error:
            for row in rows[:-1]:  # to find which
                self._render_chats([row], tools, variables, has_begun)
            raise InputError(f"{self.place(rows[-1])}: {error}") from None

    def _encode(self, rows: Sequence[Row], texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode(texts) if texts else []
        for row, ids in zip(rows, encoded, strict=True):
            if not ids:
                raise InputError(f"{self.place(row)}: the prompt has no tokens. Remove the row.")
            if max(ids) >= self._tokenizer.vocabulary:
                raise InputError(
                    f"{self.place(row)}: the tokenizer gives id {max(ids)}, but the model has "
                    f"{self._tokenizer.vocabulary} ids. Use the model's own tokenizer."
                )
        return encoded


def _place(source: Source, position: int) -> str:
    return f"{source.name}, {source.unit} {position}"


def _look_up(values: Values, name: str) -> Any:
    """A column, or with dots a key inside one."""
    if name in values:
        return values[name]
    outer, _, inner = name.partition(".")
    return _look_up(values[outer], inner) if isinstance(values.get(outer), dict) else None


def _read_prompt(values: Values, column: str) -> str | Messages:
    prompt = _look_up(values, column)
    if prompt is None and column not in values:
        raise InputError(
            f"there is no `{column}` column, only {', '.join(values) or 'an empty row'}. "
            "Name the prompt's column in `data.columns.prompt`."
        )
    if not prompt:
        raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
    if isinstance(prompt, str):
        if _PRINTED_MESSAGES.match(prompt):
            raise InputError(
                f"`{column}` is a list of messages printed as text. Save the rows as JSON "
                "Lines or Parquet, which keep lists."
            )
        return prompt
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        messages = [_plain_message(message) for message in prompt]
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
