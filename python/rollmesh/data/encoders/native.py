"""Encodes rows by Rollmesh's own conventions: each answer in the context that sampling gives it."""

from rollmesh.data.chat.messages import Chat, Messages
from rollmesh.data.chat.template import common_prefix_length
from rollmesh.data.encoders.base import RowEncoder
from rollmesh.data.loss_masks import (
    MaskedSequence,
    encode_completion,
    encode_for_classifier,
    encode_text,
    encode_turns,
    mask_after_shared_prefix,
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
from rollmesh.errors import InputError


class NativeEncoder(RowEncoder):
    @property
    def warnings(self) -> list[str]:
        trains_turns = self.has_chats and self._algorithm != "reward"
        if not trains_turns or not (closing := self._tokenizer.plain_closing):
            return []
        return [
            f"the chat template closes a turn with {closing!r}, which is not one token, so "
            "the model's end token is trained in its place. To make it one, set `eos_token`."
        ]

    @property
    def drops_long_rows(self) -> bool:
        return False

    def prefers_text(self, row: RowReader) -> bool:
        columns = self._settings.columns
        if self._algorithm != "sft":
            return bool(row.find([columns.chosen, PAIR_ALIASES["chosen"]]))
        has_parts = row.find_prompt() and row.find(COMPLETION_COLUMNS)
        is_named = columns.messages or columns.prompt or columns.completion
        return bool(is_named or has_parts or row.find([*CONVERSATION_COLUMNS, "text"]))

    def read_margin(self, row: RowReader) -> float:
        row.refuse_weights()
        return 0

    def encode_demonstration(self, row: RowReader) -> list[MaskedSequence]:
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

    def encode_pair(self, row: RowReader) -> list[MaskedSequence]:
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
            return mask_after_shared_prefix(
                [encode_text(self._tokenizer, str(answer), self._limit).ids for answer in answers]
            )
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
        if self._algorithm == "sft" and self._settings.train_on == "all":
            _refuse_untrained_turns(chat)
        turns = encode_turns(self._tokenizer, chat, first, self._limit, continues=continues)
        return (
            [self._for_classifier(chat, turns[0])]
            if turns and self._algorithm == "reward"
            else turns
        )

    def _for_classifier(self, exchange: str | Chat, first_turn: MaskedSequence) -> MaskedSequence:
        ids = encode_for_classifier(self._tokenizer, exchange, self._limit)
        return mask_from(ids, first_turn.prompt_tokens)


def _refuse_untrained_turns(chat: Chat) -> None:
    if any(message.get("weight") == 0 for message in chat.messages):
        raise InputError(
            "a turn has the weight 0, but `data.train_on: all` trains on every token. Remove one "
            "of the two."
        )
