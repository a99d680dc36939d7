"""Loads data with given completions: demonstrations for SFT, and preference pairs."""

import array
import collections
from collections.abc import Sequence
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import Chat, Messages
from rollmesh.data.chat.template import common_prefix_length
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import ImageSpan
from rollmesh.data.loss_masks import (
    MaskedSequence,
    encode_completion,
    encode_for_classifier,
    encode_text,
    encode_turns,
    make_group,
    mask_for_scalar_head,
    mask_from,
)
from rollmesh.data.row_formats import (
    COMPLETION_COLUMNS,
    CONVERSATION_COLUMNS,
    PAIR_ALIASES,
    PROMPT_COLUMNS,
    RowPrompt,
    RowReader,
    TextOrMessages,
    as_messages,
    is_answered,
)
from rollmesh.data.rows import RowDataset, StoredRow, load_splits
from rollmesh.data.sources.reader import DataFile
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

# Each of these is printed after the count of kept rows, to which "more" and "them" refer.
_WARNINGS = {
    "long": "dropped {count:,} more, whose prompts leave no room within {limit} tokens",
    "empty": "dropped {count:,} more, whose completions are empty or have the weight 0",
    "cut": "{count:,} of them are cut to {limit} tokens, and lose their ends",
}


class Example(NamedTuple):
    number: int  # the row's index, counted from 0 across all files
    source: DataFile
    position: int  # its line or record number in `source`, for error messages
    groups: list[core.Group]  # more than one only if the chat template rewrites earlier turns
    images: Sequence[Image] = ()


class ExampleDataset(RowDataset[Example]):
    """A data set for SFT, DPO or a reward model.

    Every row is tokenized on loading, so that none can fail in the middle of a run.
    """

    def __init__(
        self,
        names: Sequence[DataSource],
        split: str,
        settings: DataConfig,
        tokenizer: Tokenizer,
        limit: int,
        algorithm: str,
    ) -> None:
        super().__init__(names, settings, tokenizer)
        self.longest = 0  # the most tokens in a prompt plus one completion
        self.largest = 0  # the most tokens in a prompt plus all its completions
        self._prompt_tokens = self._tokens = 0
        self._limit = limit
        self._algorithm = algorithm
        self._counts: collections.Counter[str] = collections.Counter()
        stored_columns: dict[str, None] = {}
        read_columns: set[str] = set()
        for chunk in self._read_chunks(split):
            for stored in chunk:
                try:
                    row = self._open_row(stored.values, stored.source)
                    self._add(stored, row)
                except InputError as error:
                    raise InputError(f"{stored.place}: {error}") from None
                stored_columns |= dict.fromkeys(stored.values)
                read_columns |= row.read_columns
        self.unread_columns = [name for name in stored_columns if name not in read_columns]
        if not self.rows and self._counts["long"]:
            raise InputError(
                f"{self.name}: no prompt leaves room for an answer within the limit of {limit} "
                "tokens. Shorten them, or raise `data.max_tokens` or `data.max_prompt_tokens`."
            )
        if not self.rows:
            raise InputError(f"{self.name} has no rows with an answer. Add some.")
        self.warnings += [
            _WARNINGS[kind].format(count=count, limit=limit)
            for kind, count in self._counts.items()
            if count
        ]
        if self.has_chats and algorithm != "reward" and (closing := tokenizer.plain_closing):
            self.warnings.append(
                f"the chat template closes a turn with {closing!r}, which is not one token, so "
                "the model's end token is trained in its place. To make it one, set `eos_token`."
            )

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

    def _add(self, stored: StoredRow, row: RowReader) -> None:
        row.refuse_weights()
        is_pair = self._algorithm != "sft"
        sequences = self._read_pair(row) if is_pair else self._read_demonstration(row)
        max_prompt = min(self._limit - 1, self._settings.max_prompt_tokens or self._limit)
        kept = [each.cut(self._limit) for each in sequences if each.prompt_tokens <= max_prompt]
        if len(kept) < (2 if is_pair else 1):
            self._counts["long" if sequences else "empty"] += 1
            return
        self._counts["cut"] += kept != sequences
        for ids, _ in kept:
            self._tokenizer.check_ids(ids)
        if self._algorithm == "reward":
            kept = [mask_for_scalar_head(each.ids) for each in kept]
        for ids, mask in kept:
            self._digest.update(array.array("i", [len(ids), *ids]).tobytes() + bytes(mask))
            self.longest = max(self.longest, len(ids))
        # A pair is one group. In SFT, each sequence is a group of its own.
        images = tuple(row.images or ())
        groups = [
            make_group(stored.number, each, self._find_spans(each, images))
            for each in ([kept] if is_pair else zip(kept))
        ]
        self._count_images(images)
        self.largest = max(self.largest, *(group.count_tokens() for group in groups))
        for group in groups:
            self._prompt_tokens += len(group.prompt.tokens)
            self._tokens += group.count_tokens()
        self.rows.append(Example(stored.number, stored.source, stored.position, groups, images))

    def _find_spans(
        self, sequences: Sequence[MaskedSequence], images: Sequence[Image]
    ) -> list[ImageSpan]:
        """Finds the images that a group's sequences have before their last trained tokens."""
        if not images:
            return []
        first, *others = (
            self._tokenizer.images.find_spans(ids[: len(bytes(mask).rstrip(b"\0"))], images)
            for ids, mask in sequences
        )
        if any(spans != first for spans in others):
            raise InputError("an image comes after its answers differ. Move it into the prompt.")
        return first

    def _read_demonstration(self, row: RowReader) -> list[MaskedSequence]:
        columns = self._settings.columns
        completion = row.find([columns.completion] if columns.completion else COMPLETION_COLUMNS)
        whole = columns.messages
        if not (whole or columns.prompt or columns.completion):
            has_parts = completion and row.find([*PROMPT_COLUMNS, "input"])
            whole = row.find([*CONVERSATION_COLUMNS, *([] if has_parts else ["text"])])
            # The file mixes both formats, and this row uses the prompt and completion columns.
            if has_parts and whole and not row.has_value(whole):
                whole = None
        if not whole:
            prompt = row.read_prompt()
            column = completion or columns.completion or COMPLETION_COLUMNS[0]
            answer = row.read_answer(column, "completion")
            return self._encode_answer(row, prompt, answer) if answer else []
        text = row.read_text(whole, "messages")
        if isinstance(text, str):
            row.require_plain(text)
            return [encode_text(self._tokenizer, text, self._limit)]
        reply = row.read_logged_reply()
        if not reply and completion and not is_answered(text) and row.has_value(completion):
            reply = as_messages(row.read_answer(completion, "completion"), "assistant")
        return self._encode_chat(row, row.make_chat([*text, *reply]), 0)

    def _read_pair(self, row: RowReader) -> list[MaskedSequence]:
        columns = self._settings.columns
        answers = [
            row.read_answer(row.find([name, PAIR_ALIASES[key]]) or name, key)
            for key, name in (("chosen", columns.chosen), ("rejected", columns.rejected))
        ]
        chats = [
            each for each in answers if isinstance(each, list) and each[0]["role"] != "assistant"
        ]
        if len(chats) == 2:  # `chosen` and `rejected` are whole conversations
            conversations = [row.make_chat(self._prepend_prompt(row, each)) for each in chats]
            shared = common_prefix_length([each.messages[:-1] for each in conversations])
            turns = [self._encode_chat(row, each, shared) for each in conversations]
        elif row.find_prompt() or not all(isinstance(answer, str) for answer in answers):
            prompt = row.read_prompt()
            if not prompt.chat and row.is_chat(*answers):
                prompt = RowPrompt(prompt.text, row.make_chat(prompt.text))
            turns = [self._encode_answer(row, prompt, answer) for answer in answers]
        else:  # there is no prompt, so `chosen` and `rejected` are whole texts
            for answer in answers:
                row.require_plain(str(answer))
            texts = [
                encode_text(self._tokenizer, str(answer), self._limit).ids for answer in answers
            ]
            return [
                mask_from(ids, common_prefix_length([each[:-1] for each in texts])) for ids in texts
            ]
        if any(len(each) > 1 for each in turns):
            raise InputError(
                "an answer has several turns, and the chat template rewrites the earlier ones. "
                "Move those into the prompt."
            )
        return [each[0] for each in turns] if all(turns) else []

    @staticmethod
    def _prepend_prompt(row: RowReader, conversation: Messages) -> Messages:
        """Prepends the row's prompt column to a conversation, unless that already contains it."""
        column = row.find_prompt()
        prompt = row.read_text(column, "prompt") if column and row.has_value(column) else []
        if isinstance(prompt, str) or all(message in conversation for message in prompt):
            return conversation
        if prompt[-1]["role"] == "user" or conversation[0]["role"] == "system":
            raise InputError(
                f"its answers are whole conversations that do not begin as `{column}` does. "
                "Remove that column, or keep only the assistant's turns in the answers."
            )
        return [*prompt, *conversation]

    def _encode_answer(
        self, row: RowReader, prompt: RowPrompt, answer: TextOrMessages
    ) -> list[MaskedSequence]:
        if prompt.chat or not isinstance(answer, str):
            prompt_chat = prompt.chat or row.make_chat(prompt.text)
            chat = prompt_chat.with_messages(
                [*prompt_chat.messages, *as_messages(answer, "assistant")]
            )
            return self._encode_chat(row, chat, len(prompt_chat.messages), continues=True)
        text = str(prompt.text)
        row.require_plain(text)
        masked = encode_completion(self._tokenizer, text, answer, self._limit)
        return [
            self._for_classifier(text + answer, masked) if self._algorithm == "reward" else masked
        ]

    def _encode_chat(
        self, row: RowReader, chat: Chat, first: int, *, continues: bool = False
    ) -> list[MaskedSequence]:
        self.has_chats = True
        row.note_images(chat)
        turns = encode_turns(self._tokenizer, chat, first, self._limit, continues=continues)
        return (
            [self._for_classifier(chat, turns[0])]
            if turns and self._algorithm == "reward"
            else turns
        )

    def _for_classifier(self, exchange: str | Chat, first_turn: MaskedSequence) -> MaskedSequence:
        ids = encode_for_classifier(self._tokenizer, exchange, self._limit)
        return mask_from(ids, first_turn.prompt_tokens)


def load_examples(
    recipe: Recipe, tokenizer: Tokenizer, positions: int, *, trains: bool
) -> dict[str, ExampleDataset]:
    """Loads the train and eval splits. `positions` is the model's maximum sequence length."""
    limit = min(positions, recipe.data.max_tokens or positions)

    def load(names: list[DataSource], split: str) -> ExampleDataset:
        return ExampleDataset(names, split, recipe.data, tokenizer, limit, recipe.algorithm)

    return load_splits(recipe, tokenizer, load, trains=trains)
