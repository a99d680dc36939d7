"""Encodes rows as TRL's SFTTrainer, DPOTrainer and RewardTrainer do, for `data.conventions: trl`.

The chat template gets a conversation as it is stored, and renders it once. Columns that TRL does
not know are not read. Where TRL fails on a row that has one plain meaning, that meaning is taken.
"""

import math
import operator

from rollmesh.data.chat.messages import Chat, Messages, list_images, read_messages, read_tools
from rollmesh.data.chat.template import common_prefix_length
from rollmesh.data.encoders.base import RowEncoder
from rollmesh.data.loss_masks import MaskedSequence, encode_turns, mask_from
from rollmesh.data.row_formats import RowReader, TextOrMessages, as_messages
from rollmesh.data.sources.json_rows import parse_if_json
from rollmesh.errors import InputError

_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class TrlEncoder(RowEncoder):
    _has_unended_completions = False

    @property
    def warnings(self) -> list[str]:
        if not self._has_unended_completions:
            return []
        return [
            f"beside a `{self._text_column}` column, TRL adds no end token to `completion`, so "
            "the model does not learn to stop. Remove that column."
        ]

    @property
    def drops_long_rows(self) -> bool:
        return self._algorithm == "reward"

    def prefers_text(self, row: RowReader) -> bool:
        return self._algorithm == "dpo" and row.has_value(self._settings.columns.chosen)

    def read_margin(self, row: RowReader) -> float:
        margin = row.read_value("margin") if self._algorithm == "reward" else None
        if margin is not None and not (isinstance(margin, int | float) and math.isfinite(margin)):
            raise InputError("`margin` is no finite number. Write one, or leave it empty.")
        return float(margin or 0)

    def encode_demonstration(self, row: RowReader) -> list[MaskedSequence]:
        completion_column = self._settings.columns.completion or "completion"
        if None not in (row.peek(self._prompt_column), row.peek(completion_column)):
            prompt = _read(row, self._prompt_column, "prompt")
            completion = _read(row, completion_column, "completion")
            if row.is_chat(prompt, completion):
                return self._encode_completion(row, prompt, completion)
            text = row.peek(self._text_column)
            if isinstance(text, str) and self._with_end(text) != text:  # TRL ends only that text
                self._has_unended_completions = True
            else:
                completion = self._with_end(str(completion))
            return self._encode_continuations(str(prompt), [str(completion)])
        column = self._find_whole(row)
        whole = _read(row, column, "messages")
        if row.peek(column) in (None, []):
            return []
        if isinstance(whole, str):
            row.refuse_images("its text is one plain string")
            ids = self._tokenizer.encode_with_special_tokens(self._with_end(whole))
            return [mask_from(ids, 1)]
        chat = self._make_chat(row, whole)
        if self._settings.train_on == "all":
            return [mask_from(self._encode(self._render(chat)), 1)]
        return self._encode_assistant_turns(chat)

    def encode_pair(self, row: RowReader) -> list[MaskedSequence]:
        columns = self._settings.columns
        answers = [_read(row, columns.chosen, "chosen"), _read(row, columns.rejected, "rejected")]
        # Whole conversations contain their prompt, whatever a column of plain text says beside.
        is_whole = isinstance(row.peek(self._prompt_column), str) and all(
            isinstance(each, list) and each[0]["role"] != "assistant" for each in answers
        )
        if row.peek(self._prompt_column) is None or is_whole:
            prompt, answers = _split_off_prompt(*answers)
        else:
            prompt = _read(row, self._prompt_column, "prompt")
        if row.is_chat(prompt, *answers):
            return self._encode_replies(row, prompt, answers)
        return self._encode_continuations(
            str(prompt), [self._with_end(str(answer)) for answer in answers]
        )

    @property
    def _prompt_column(self) -> str:
        return self._settings.columns.prompt or "prompt"

    @property
    def _text_column(self) -> str:
        return self._settings.columns.messages or "text"

    def _find_whole(self, row: RowReader) -> str:
        """Returns the column of a row without a prompt. A conversation comes before a text."""
        candidates = (self._text_column, "conversations", "messages")
        lists = (name for name in candidates if isinstance(row.peek(name), list))
        return next(lists, None) or row.find(candidates) or self._text_column

    def _with_end(self, text: str) -> str:
        end = self._tokenizer.eos_text
        return text if text.endswith(end) else text + end

    def _encode_continuations(self, prompt: str, answers: list[str]) -> list[MaskedSequence]:
        encode = self._tokenizer.encode_with_special_tokens
        return _mask_after(encode(prompt), [encode(prompt + answer) for answer in answers])

    def _encode_replies(
        self, row: RowReader, prompt: TextOrMessages, answers: list[TextOrMessages]
    ) -> list[MaskedSequence]:
        asked = as_messages(prompt, "user") if prompt else []
        chats = [self._make_chat(row, asked + as_messages(each, "assistant")) for each in answers]
        wholes = [self._encode(self._render(chat)) for chat in chats]
        if not asked and self._algorithm == "reward":  # which scores whole sequences
            return _mask_after(wholes[0][:1], wholes)
        if not asked:
            raise InputError("its answers share no prompt. Add one.")
        start = chats[0].messages[: -len(as_messages(answers[0], "assistant"))]
        text = self._tokenizer.template.render(chats[0].with_messages(start), "reply")
        return _mask_after(self._encode(text), wholes)

    def _encode_completion(
        self, row: RowReader, prompt: TextOrMessages, completion: TextOrMessages
    ) -> list[MaskedSequence]:
        (whole,) = self._encode_replies(row, prompt, [completion])
        if self._settings.train_on != "assistant":
            return [whole]
        replies = as_messages(completion, "assistant")
        chat = self._make_chat(row, as_messages(prompt, "user") + replies)
        turns = self._encode_assistant_turns(chat, len(chat.messages) - len(replies))
        if [each.ids for each in turns] != [whole.ids]:  # the template has rewritten a turn
            return turns
        return [whole._replace(mask=list(map(operator.and_, whole.mask, turns[0].mask)))]

    def _encode_assistant_turns(self, chat: Chat, first: int = 0) -> list[MaskedSequence]:
        """Masks what `{% generation %}` markers enclose, or would enclose if the template had any:
        all that it writes for an assistant's message after the generation prompt. Turns before
        message `first` may be left out."""
        template, messages = self._tokenizer.template, chat.messages
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if template.marks_generation and not list_images(messages):
            ids, mask = template.encode_with_marks(chat)
            if not any(mask[1:]):
                raise _no_reply()
            return [MaskedSequence(ids, [False, *mask[1:]])]
        if not any(turns):  # a turn at index 0 follows no generation prompt
            raise _no_reply()
        text = self._render(chat)
        ids = self._encode(text)
        mask = [False] * len(ids)
        for at in filter(None, turns):
            before = template.render(chat.with_messages(messages[:at]), "reply")
            through = self._render(chat.with_messages(messages[: at + 1]))
            if not (through.startswith(before) and text.startswith(through)):
                # The template rewrites earlier turns, so no one text has each in its true context.
                normalised = messages if list_images(messages) else read_messages(messages)
                return encode_turns(
                    self._tokenizer, chat.with_messages(normalised), first, self._limit
                )
            start, stop = (common_prefix_length([ids, self._encode(s)]) for s in (before, through))
            mask[start:stop] = [True] * (stop - start)
        return [MaskedSequence(ids, [False, *mask[1:]])]

    def _make_chat(self, row: RowReader, messages: Messages) -> Chat:
        self.has_chats = True
        if (system := self._settings.system) and messages[0]["role"] != "system":
            messages = as_messages(system, "system") + messages
        normalised = read_messages(messages)
        if row.has_column_images or list_images(normalised):  # the template needs them normalised
            messages = row.place_images(normalised)
        tools = parse_if_json(row.read_value("tools"))
        chat = Chat(messages, tools if read_tools(tools) else None, row.read_variables())
        row.note_images(chat)
        return chat

    def _render(self, chat: Chat) -> str:
        return self._tokenizer.template.render(chat, "closed")

    def _encode(self, rendered: str) -> list[int]:
        return self._tokenizer.encode([rendered], is_chat=True, limit=self._limit)[0]


def _no_reply() -> InputError:
    return InputError(
        "it has no message with the role `assistant` to train on. Add one, or set "
        "`data.train_on: all`."
    )


def _read(row: RowReader, column: str, key: str) -> TextOrMessages:
    """Reads a text or messages. Messages are checked, but only ShareGPT's keys are renamed."""
    stored = row.peek(column)
    checked = row.read_answer(column, key)
    if isinstance(checked, str):
        return stored if isinstance(stored, str) else checked
    if not isinstance(stored, list):
        return checked
    return [
        {_SHAREGPT_KEYS.get(name, name): value for name, value in message.items()}
        if message.get("role") is None
        else message
        for message in stored
    ]


def _split_off_prompt(*answers: TextOrMessages) -> tuple[TextOrMessages, list[TextOrMessages]]:
    """Returns what two whole texts or conversations begin with, and the rest of each."""
    if len(set(map(type, answers))) > 1:
        raise InputError("one answer is text, and the other messages. Write both in one form.")
    size, shortest = common_prefix_length(answers), min(map(len, answers))
    # Each answer keeps at least one element, and a word keeps the space before it.
    if size and (size == shortest or answers[0][size - 1] == " "):
        size -= 1
    return answers[0][:size], [answer[size:] for answer in answers]


def _mask_after(prompt: list[int], wholes: list[list[int]]) -> list[MaskedSequence]:
    """Trains from the first token at which any of the sequences departs from the prompt's ids."""
    start = common_prefix_length([prompt, *wholes])
    return [mask_from(ids, start) for ids in wholes]
