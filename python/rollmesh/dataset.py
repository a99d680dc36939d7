"""Rows as prompts to sample from."""

import array
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollmesh.data_files import Source, Values, open_sources
from rollmesh.errors import InputError
from rollmesh.recipe import Data
from rollmesh.rows import PROMPT_COLUMNS, Rows, as_chat, find_column, look_up, read_text
from rollmesh.tokens import Form, Messages, Tokenizer

_ANSWER_COLUMNS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
# Past this many rows, a prompt is encoded at load only if its size says that it could be too long.
_ROWS_MEASURED_EXACTLY = 10_000


class Row(NamedTuple):
    number: int  # from 0, over all files
    source: Source
    position: int  # in its source, for messages
    values: Values
    prompt: str | Messages


class Dataset(Rows[Row]):
    """Every row is checked and rendered here, so that none fails in the middle of a run."""

    def __init__(
        self,
        names: Sequence[str],
        split: str,
        settings: Data,
        tokenizer: Tokenizer,
        max_tokens: int,
        tools: Sequence[Any] = (),
    ) -> None:
        super().__init__(names)
        self._tools = list(tools)
        self.max_tokens = max_tokens
        self._dropped = 0
        self.longest_prompt = 0  # in tokens; an upper bound for a large file
        self._measured = array.array("i")  # the lengths of prompts that were encoded
        self._settings = settings
        self._tokenizer = tokenizer
        self._columns: dict[str, None] = {}
        chosen = settings.columns.prompt
        candidates = (chosen,) if chosen else PROMPT_COLUMNS
        for source in open_sources(names, settings.subset, split, candidates):
            self._add_source(source, candidates)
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
        self.columns = [name for name in self._columns if name != "prompt"]
        if settings.columns.answer:
            self.require_answers("the recipe")

    @property
    def mean_prompt(self) -> float:
        return statistics.fmean(self._measured or [self.longest_prompt])

    def place(self, row: Row) -> str:
        return row.source.place(row.position)

    def answer(self, row: Row) -> Any:
        chosen = self._settings.columns.answer
        answers = (look_up(row.values, name) for name in ((chosen,) if chosen else _ANSWER_COLUMNS))
        return next((answer for answer in answers if answer is not None), None)

    def require_answers(self, user: str) -> None:
        if row := next((row for row in self.rows if self.answer(row) is None), None):
            raise InputError(
                f"{self.place(row)} has no `{self._settings.columns.answer or 'answer'}`, "
                f"which {user} needs. Fill it in, or name one of {', '.join(row.values)} in "
                "`data.columns.answer`."
            )

    def form(self, row: Row) -> Form | None:
        """None for a prompt that is used as it is."""
        settings = self._settings
        if isinstance(row.prompt, str) and not (settings.chat or settings.system or self._tools):
            return None
        return Form(self._tools or row.values.get("tools"), row.values.get("chat_template_kwargs"))

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        return self._encode(rows, self._render(rows))

    def _add_source(self, source: Source, candidates: Sequence[str]) -> None:
        column = ""
        for chunk in self._read_chunks(source):
            column = column or find_column(chunk[0][2], candidates) or candidates[0]
            rows = []
            for number, position, values in chunk:
                try:
                    rows.append(Row(number, source, position, values, read_text(values, column)))
                except InputError as error:
                    raise InputError(f"{source.place(position)}: {error}") from None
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
            # A token is a byte or more. Then come BOS and a leading space.
            lengths.append(len(content) + 2)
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
            if rows[index].number < _ROWS_MEASURED_EXACTLY and len(ids) <= self.max_tokens:
                self._measured.append(len(ids))
        for row, length in zip(rows, lengths, strict=True):
            if length > self.max_tokens:
                self._dropped += 1
            else:
                self.rows.append(row)
                self.longest_prompt = max(self.longest_prompt, length)

    def _render(self, rows: Sequence[Row]) -> list[str]:
        def template_arguments(row: Row) -> tuple[Form | None, bool]:
            has_begun = not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant"
            return self.form(row), has_begun

        # Many at a time, since a call costs several times what a rendering does.
        texts: list[str] = []
        for (form, has_begun), alike in itertools.groupby(rows, template_arguments):
            if form is None:
                texts.extend(str(row.prompt) for row in alike)
            else:
                texts.extend(self._render_chats(list(alike), form, has_begun))
        return texts

    def _render_chats(self, rows: Sequence[Row], form: Form, has_begun: bool) -> list[str]:
        chats = [as_chat(row.prompt, self._settings.system) for row in rows]
        try:
            return self._tokenizer.render(chats, form, "continue" if has_begun else "reply")
        except InputError as error:
            for row in rows[:-1]:  # to find which
                self._render_chats([row], form, has_begun)
            raise InputError(f"{self.place(rows[-1])}: {error}") from None

    def _encode(self, rows: Sequence[Row], texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode(texts) if texts else []
        for row, ids in zip(rows, encoded, strict=True):
            try:
                if not ids:
                    raise InputError("the prompt has no tokens. Remove the row.")
                self._tokenizer.check_ids(ids)
            except InputError as error:
                raise InputError(f"{self.place(row)}: {error}") from None
        return encoded
