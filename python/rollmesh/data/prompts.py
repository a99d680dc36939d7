"""Loads a data set of prompts to sample from."""

import array
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollmesh._engine import core
from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Settings
from rollmesh.data.chat.messages import Chat, list_images
from rollmesh.data.chat.template import find_hidden_tool
from rollmesh.data.columns import RowValues, look_up
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import to_engine
from rollmesh.data.loss_masks import require_tools
from rollmesh.data.row_formats import TextOrMessages, is_answered
from rollmesh.data.rows import RowDataset, StoredRow
from rollmesh.data.sources.reader import DataFile
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

_ANSWER_COLUMNS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
# After this many rows, loading tokenizes a prompt only if its byte count says it may be too long.
_ROWS_MEASURED_EXACTLY = 10_000


class PromptRow(NamedTuple):
    number: int  # the row's index, counted from 0 across all files
    source: DataFile
    position: int  # its line or record number in `source`, for error messages
    values: RowValues
    prompt: TextOrMessages
    is_chat: bool  # whether the prompt goes through the chat template
    images: Sequence[Image] = ()


class PromptDataset(RowDataset[PromptRow]):
    """Prompts for RL. Every row is rendered on loading, so a malformed one fails early."""

    def __init__(
        self,
        names: Sequence[DataSource],
        split: str,
        settings: DataConfig,
        tokenizer: Tokenizer,
        max_tokens: int,
        tools: Sequence[Any] = (),
    ) -> None:
        super().__init__(names, settings, tokenizer)
        self._tools = list(tools)
        self.max_tokens = max_tokens
        self._dropped = 0
        self.longest_prompt = 0  # in tokens; only an upper bound for a large data set
        self._measured = array.array("i")  # the lengths of prompts that were encoded
        self._prompt_columns: dict[DataFile, str | None] = {}  # found from each file's first row
        columns: dict[str, None] = {}
        with self._open_chunks(split) as chunks:
            for chunk in chunks:
                self._add_rows_that_fit([self._read_row(stored) for stored in chunk])
                columns |= dict.fromkeys(name for stored in chunk for name in stored.values)
        if self._dropped and not self.rows:
            raise InputError(
                f"{self.name}: every prompt is over the limit of {max_tokens} tokens. Shorten "
                "them, or make room with `data.max_prompt_tokens` or `sampling.max_new_tokens`."
            )
        if not self.rows:
            raise InputError(f"{self.name} has no rows. Add some.")
        if self._dropped:
            self.warnings.append(
                f"dropped {self._dropped:,} more, with prompts over {max_tokens} tokens"
            )
        first = self.chat(self.rows[0]) if self._tools else None
        if (
            first
            and first.messages[0]["role"] != "system"
            and find_hidden_tool(first.tools, self._render(self.rows[0], first))
        ):
            self.warnings.append(
                "the chat template does not show the tools. Describe them in `data.system`."
            )
        self.columns = [name for name in columns if name != "prompt"]
        if settings.columns.answer:
            self.require_answers("the recipe")

    @property
    def mean_prompt(self) -> float:
        return statistics.fmean(self._measured or [self.longest_prompt])

    def place(self, row: PromptRow) -> str:
        return row.source.place(row.position)

    def answer(self, row: PromptRow) -> Any:
        """Returns the row's ground-truth answer, or None if it has none."""
        chosen = self._settings.columns.answer
        answers = (look_up(row.values, name) for name in ((chosen,) if chosen else _ANSWER_COLUMNS))
        return next((answer for answer in answers if answer is not None), None)

    def require_answers(self, user: str) -> None:
        """Raises unless every row has an answer. `user` names what needs them, for the error."""
        if row := next((row for row in self.rows if self.answer(row) is None), None):
            raise InputError(
                f"{self.place(row)} has no `{self._settings.columns.answer or 'answer'}`, "
                f"which {user} needs. Fill it in, or name one of {', '.join(row.values)} in "
                "`data.columns.answer`."
            )

    def chat(self, row: PromptRow) -> Chat | None:
        """Returns the chat template's inputs, or None if the row's prompt is plain text."""
        if not row.is_chat:
            return None
        return self._open_row(row.values, row.source).make_chat(row.prompt, self._tools)

    def encode(self, rows: Sequence[PromptRow]) -> list[list[int]]:
        return self._encode([(row, self._render(row, self.chat(row))) for row in rows], None)

    def make_prompt(self, row: PromptRow, ids: list[int]) -> core.Prompt:
        """Returns a row's prompt for the engine, given what `encode` has made of it."""
        spans = self._tokenizer.images.find_spans(ids, row.images) if row.images else []
        return core.Prompt(row.number, ids, to_engine(spans))

    def _read_row(self, stored: StoredRow) -> tuple[PromptRow, str]:
        """Returns the row, and its prompt as the text that the model will get."""
        try:
            reader = self._open_row(stored.values, stored.source)
            if stored.source not in self._prompt_columns:
                self._prompt_columns[stored.source] = reader.find_prompt()
            prompt, chat = reader.read_prompt(self._prompt_columns[stored.source], self._tools)
            if not chat:
                reader.require_plain(str(prompt))
        except InputError as error:
            raise InputError(f"{stored.place}: {error}") from None
        row = PromptRow(
            *stored, prompt, chat is not None, tuple(list_images(chat.messages) if chat else ())
        )
        self.has_chats |= row.is_chat
        return row, self._render(row, chat)

    def _render(self, row: PromptRow, chat: Chat | None) -> str:
        if chat is None:
            return str(row.prompt)
        try:
            text = self._tokenizer.template.render_prompt(chat, continues=is_answered(row.prompt))
            # Only a row's own tools must appear in the text. The model may have been fine-tuned to
            # know the recipe's tools without being shown them.
            if not self._tools:
                require_tools(chat, text)
        except InputError as error:
            raise InputError(f"{self.place(row)}: {error}") from None
        return text

    def _add_rows_that_fit(self, rendered: Sequence[tuple[PromptRow, str]]) -> None:
        lengths = []
        for row, text in rendered:
            try:
                content = text.encode()
            except UnicodeEncodeError:
                raise InputError(
                    f"{self.place(row)}: the prompt holds half of a \\u escape pair. Remove it."
                ) from None
            self._digest.update(content + b"\0")
            # This bounds the token count: a token has at least one byte, and the tokenizer may add
            # a BOS token and a leading space.
            lengths.append(len(content) + 2)
        to_encode = [
            index
            for index, (row, _) in enumerate(rendered)
            if row.number < _ROWS_MEASURED_EXACTLY or row.images or lengths[index] > self.max_tokens
        ]
        encoded = self._encode([rendered[index] for index in to_encode], self.max_tokens)
        for index, ids in zip(to_encode, encoded, strict=True):
            lengths[index] = len(ids)
            if rendered[index][0].number < _ROWS_MEASURED_EXACTLY and len(ids) <= self.max_tokens:
                self._measured.append(len(ids))
        for (row, _), length in zip(rendered, lengths, strict=True):
            if length > self.max_tokens:
                self._dropped += 1
            else:
                self.rows.append(row)
                self._count_images(row.images)
                self.longest_prompt = max(self.longest_prompt, length)

    def _encode(
        self, rendered: Sequence[tuple[PromptRow, str]], limit: int | None
    ) -> list[list[int]]:
        encoded: list[list[int]] = []
        for is_chat, same_kind in itertools.groupby(rendered, lambda each: each[0].is_chat):
            texts = [text for _, text in same_kind]
            encoded += self._tokenizer.encode(texts, is_chat=is_chat, limit=limit)
        for (row, _), ids in zip(rendered, encoded, strict=True):
            try:
                if not ids:
                    raise InputError("the prompt has no tokens. Remove the row.")
                self._tokenizer.check_ids(ids)
            except InputError as error:
                raise InputError(f"{self.place(row)}: {error}") from None
        return encoded


def room_for_prompts(settings: Settings, positions: int, limit: int | None) -> int:
    """Returns the longest prompt length that leaves room for `max_new_tokens`, at most `limit`.

    `positions` is the model's context length.
    """
    new_tokens = settings.sampling.max_new_tokens
    if new_tokens >= positions:
        raise InputError(
            f"`sampling.max_new_tokens` is {new_tokens}, but the model has {positions} "
            "positions for prompt and completion together. Lower it."
        )
    return min(positions - new_tokens, limit or positions)
