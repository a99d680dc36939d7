"""Rows that hold their answers: demonstrations for SFT, and pairs for DPO and reward models."""

import array
import collections
from collections.abc import Sequence
from typing import NamedTuple

from rollmesh.answers import (
    Marked,
    count_common,
    make_group,
    mark_after,
    mark_answer,
    mark_end,
    mark_turns,
)
from rollmesh.data_files import Values, open_sources
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.recipe import Data
from rollmesh.rows import PROMPT_COLUMNS, Rows, as_chat, find_column, look_up, read_text
from rollmesh.tokens import Form, Messages, Tokenizer

_COMPLETION_COLUMNS = ("completion", "response", "answer", "solution", "output")
_WHOLE_COLUMNS = ("messages", "text")
_WARNINGS = {
    "long": "dropped {count:,} more, whose prompts leave no room within {limit} tokens",
    "empty": "dropped {count:,} more, whose completions are empty",
    "cut": "{count:,} of them are cut to {limit} tokens, and lose their ends",
    "endless": "{count:,} of them teach no stopping: the chat template writes no end token",
}


class Example(NamedTuple):
    number: int  # from 0, over all files
    groups: list[core.Group]  # several only where the template rewrites earlier turns


class Examples(Rows[Example]):
    """Every row is encoded here, so that none fails in the middle of a run."""

    def __init__(
        self,
        names: Sequence[str],
        split: str,
        settings: Data,
        tokenizer: Tokenizer,
        limit: int,
        algorithm: str,
    ) -> None:
        super().__init__(names)
        self.longest = 0  # of a prompt and one answer, in tokens
        self.largest = 0  # of a prompt and all its answers
        self._prompt_tokens = self._tokens = 0
        self._settings = settings
        self._tokenizer = tokenizer
        self._limit = limit
        self._algorithm = algorithm
        self._counts: collections.Counter[str] = collections.Counter()
        columns = settings.columns
        self._prompts = (columns.prompt,) if columns.prompt else PROMPT_COLUMNS
        self._wholes = (columns.messages,) if columns.messages else _WHOLE_COLUMNS
        texts = (*self._prompts, *self._wholes, columns.chosen, columns.rejected)
        for source in open_sources(names, settings.subset, split, texts):
            for chunk in self._read_chunks(source):
                for number, position, values in chunk:
                    try:
                        self._add(number, values)
                    except InputError as error:
                        raise InputError(f"{source.place(position)}: {error}") from None
        if not self.rows and self._counts["long"]:
            raise InputError(
                f"{self.name}: no prompt leaves room for an answer within the limit of {limit} "
                "tokens. "
                "Shorten them, or raise `data.max_tokens` or `data.max_prompt_tokens`."
            )
        if not self.rows:
            raise InputError(f"{self.name} has no rows with an answer. Add some.")
        self.warnings = [
            _WARNINGS[kind].format(count=count, limit=limit)
            for kind, count in self._counts.items()
            if count
        ]

    @property
    def mean_prompt(self) -> float:
        return self._prompt_tokens / len(self.rows)

    @property
    def mean_answer(self) -> float:
        return (
            (self._tokens - self._prompt_tokens)
            / len(self.rows)
            / len(self.rows[0].groups[0].samples)
        )

    def _add(self, number: int, values: Values) -> None:
        form = Form(values.get("tools"), values.get("chat_template_kwargs"))
        is_pair = self._algorithm != "sft"
        sequences = (
            self._read_pair(values, form) if is_pair else self._read_demonstration(values, form)
        )
        room = min(self._limit - 1, self._settings.max_prompt_tokens or self._limit)
        kept = [each.cut(self._limit) for each in sequences if each.prompt_tokens <= room]
        if len(kept) < (2 if is_pair else 1):
            self._counts["long" if sequences else "empty"] += 1
            return
        self._counts["cut"] += kept != sequences
        self._counts["endless"] += (
            not is_pair and sequences[-1].ids[-1] not in self._tokenizer.end_ids
        )
        if self._algorithm == "reward":
            kept = [mark_end(each.ids) for each in kept]
        for ids, mask in kept:
            self._tokenizer.check_ids(ids)
            self._digest.update(array.array("i", [len(ids), *ids]).tobytes() + bytes(mask))
            self.longest = max(self.longest, len(ids))
        groups = [make_group(number, each) for each in ([kept] if is_pair else zip(kept))]
        self.largest = max(self.largest, *(group.count_tokens() for group in groups))
        for group in groups:
            self._prompt_tokens += len(group.prompt.tokens)
            self._tokens += group.count_tokens()
        self.rows.append(Example(number, groups))

    def _read_demonstration(self, values: Values, form: Form) -> list[Marked]:
        columns = self._settings.columns
        names = (columns.completion,) if columns.completion else _COMPLETION_COLUMNS
        whole, completion = find_column(values, self._wholes), find_column(values, names)
        is_named = columns.prompt or columns.completion
        has_parts = completion and find_column(values, self._prompts) and whole == "text"
        if columns.messages or (whole and not is_named and not has_parts):
            text = read_text(values, whole or self._wholes[0], "messages")
            if not isinstance(text, str):
                return self._mark_chat(text, 0, form)
            return [mark_answer(self._tokenizer, "", text)]
        prompt = read_text(values, find_column(values, self._prompts) or self._prompts[0])
        answer = _read_answer(values, completion or names[0], "completion")
        return self._mark(prompt, answer, form) if answer else []

    def _read_pair(self, values: Values, form: Form) -> list[Marked]:
        columns = self._settings.columns
        answers = [
            _read_answer(values, columns.chosen, "chosen"),
            _read_answer(values, columns.rejected, "rejected"),
        ]
        chats = [
            each for each in answers if not isinstance(each, str) and each[0]["role"] != "assistant"
        ]
        column = columns.prompt or find_column(values, self._prompts)
        if len(chats) == 2:  # each is the whole conversation
            shared = count_common([chat[:-1] for chat in chats])
            turns = [self._mark_chat(chat, shared, form) for chat in chats]
        elif column or not all(isinstance(answer, str) for answer in answers):
            prompt = read_text(values, column or self._prompts[0])
            turns = [self._mark(prompt, answer, form) for answer in answers]
        else:  # each is the whole text
            texts = [mark_answer(self._tokenizer, "", str(answer)).ids for answer in answers]
            return [mark_after(ids, count_common([each[:-1] for each in texts])) for ids in texts]
        if any(len(each) > 1 for each in turns):
            raise InputError(
                "an answer has several turns, and the chat template rewrites the earlier ones. "
                "Move those into the prompt."
            )
        return [each[0] for each in turns]

    def _mark(self, prompt: str | Messages, answer: str | Messages, form: Form) -> list[Marked]:
        if (
            isinstance(prompt, str)
            and isinstance(answer, str)
            and not (self._settings.chat or self._settings.system)
        ):
            return [mark_answer(self._tokenizer, prompt, answer)]
        asked = as_chat(prompt, None)
        replies = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        return self._mark_chat([*asked, *replies], len(asked), form)

    def _mark_chat(self, messages: Messages, first: int, form: Form) -> list[Marked]:
        chat = as_chat(messages, self._settings.system)
        turns = mark_turns(
            self._tokenizer, chat, form, first + len(chat) - len(messages), self._limit
        )
        if self._algorithm != "reward":
            return turns
        # A classifier reads all that the template writes, after the end token too.
        (ids,) = self._tokenizer.encode(self._tokenizer.render([chat], form, "closed"))
        return [mark_after(ids, turns[0].prompt_tokens)]


def _read_answer(values: Values, column: str, key: str) -> str | Messages:
    answer = look_up(values, column)
    if isinstance(answer, int | float):
        return str(answer)
    return "" if column in values and not answer else read_text(values, column, key)
