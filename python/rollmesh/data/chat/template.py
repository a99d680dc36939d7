"""A model's chat template: the text of a conversation, and whether it shows all of it."""

import datetime
import functools
import inspect
import json
import string
from collections.abc import Sequence
from typing import Any, Literal

from rollmesh.data.chat.messages import Chat, Message, Messages, name_tool
from rollmesh.errors import InputError, first_line

# Where a text ends: where the assistant is to reply, inside the last message, or after it.
Ending = Literal["reply", "continue", "closed"]

# It stands in for a message's text, to find where the template puts that.
MARKER = "0123marker3210"
PLACEHOLDER_REPLY: Message = {"role": "assistant", "content": MARKER}
PLACEHOLDER_QUESTION: Message = {"role": "user", "content": "?"}

# transformers gives templates a `strftime_now` that reads the clock, and lets no function be
# passed in its place. This macro hides it.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in time_codes %}{% set now.text = now.text.replace(code, value) %}"
    "{% endfor %}{{ now.text }}{% endmacro %}{{ '' }}"
)


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, variables: dict[str, Any], now: datetime.datetime | None
    ) -> None:
        """`variables` lie under each chat's own. Without `now`, the template sees the clock."""
        self._tokenizer = tokenizer
        stored = tokenizer.chat_template or ""
        self.source: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        self.unused_variables: set[str] = set()  # that were given, but that it never mentions
        self._reserved = {
            "messages",
            "time_codes",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        } - {"documents"}
        self._variables = self.check_variables(variables)
        self._time_codes = []
        if now and "strftime_now" in self.source:
            codes = (f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters)
            self._time_codes = [(code, now.strftime(code)) for code in codes]

    def render(self, chat: Chat, ending: Ending) -> str:
        if not self.source:
            raise InputError(
                "the prompt is a chat, but the model has no chat template. Name a Jinja file or "
                "another model in `chat_template`, or use plain strings without `data.chat`."
            )
        variables = self._variables | self.check_variables(chat.variables or {})
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            self._refuse_special_tokens(chat)
        try:
            if self._time_codes:
                source = self._tokenizer.get_chat_template(None, chat.tools)
                variables |= {
                    "chat_template": _FIXED_CLOCK + source,
                    "time_codes": self._time_codes,
                }
            text: str = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                **variables,
                tokenize=False,
                add_generation_prompt=ending == "reply",
                continue_final_message=ending == "continue",
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refuses the messages: {first_line(error)}. Change "
                "them, or name another template in `chat_template`."
            ) from None
        return text

    def render_prompt(self, chat: Chat, *, continues: bool = False, shown: int = 0) -> str:
        """The text that the model is given to write its next turn, or to finish the last one.

        It refuses a chat of which the template passes something over. The first `shown` messages
        have been through this check already.
        """
        text = self.render(chat, "continue" if continues else "reply")
        for index, message in enumerate(chat.messages[shown:], shown):
            role, content = message["role"], message["content"].strip()
            if role not in ("user", "assistant") and content not in text:
                self._require_place(chat, index)
        return text

    @functools.cached_property
    def footer(self) -> str:
        """What it writes after the text of the assistant's last turn."""
        return self._write_after_turn([])

    @functools.cached_property
    def turn_footer(self) -> str:
        """The part of `footer` that it also writes when the conversation goes on."""
        going_on = self._write_after_turn([PLACEHOLDER_QUESTION])
        return self.footer[: common_prefix_length([self.footer, going_on])]

    def _write_after_turn(self, later: Messages) -> str:
        try:
            return self.render(
                Chat([PLACEHOLDER_QUESTION, PLACEHOLDER_REPLY, *later]), "closed"
            ).partition(MARKER)[2]
        except InputError:
            return ""  # the chats that it is given will name the fault

    def _require_place(self, chat: Chat, index: int) -> None:
        """A template may escape a message, or show it only while it is recent."""
        message = chat.messages[index]
        after = chat.messages[index + 1 : index + 2] if message["role"] == "system" else []
        probe = [*chat.messages[:index], message | {"content": MARKER}, *after]
        if MARKER not in self.render(chat.with_messages(probe), "reply"):
            raise InputError(
                f"the chat template leaves out message {index + 1}, whose role is "
                f"`{message['role']}`. Move its text into a user's message, or name another "
                "template in `chat_template`."
            )

    def check_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        for name in variables:
            if name in self._reserved:
                raise InputError(
                    f"`{name}` in `chat_template_kwargs` is no variable of a chat template. "
                    "Remove it."
                )
            if name not in self.source and len(self.unused_variables) < 16:
                self.unused_variables.add(name)
        return variables

    def _refuse_special_tokens(self, chat: Chat) -> None:
        """This tokenizer would encode them as plain text, which a rendered text cannot express."""
        given = json.dumps(chat, ensure_ascii=False, default=str)
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and token.content in given:
                raise InputError(
                    f"a message holds the special token {token.content}, and the tokenizer has "
                    "`sanitize_control_tokens` on. Remove the token."
                )


def find_hidden_tool(tools: list[Any] | None, text: str) -> str | None:
    """The name of a tool that a prompt's text does not mention."""
    return next((name for name in map(name_tool, tools or ()) if name not in text), None)


def common_prefix_length(sequences: Sequence[Sequence[object]]) -> int:
    """The length of the prefix that they all have."""
    columns = zip(*sequences, strict=False)
    differing = (
        at for at, column in enumerate(columns) if any(each != column[0] for each in column)
    )
    return next(differing, min(map(len, sequences)))
