"""Applies a model's chat template, and checks that it does not silently drop messages."""

import datetime
import functools
import inspect
import json
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rollmesh.data.chat.messages import Chat, Message, Messages, list_images, name_tool, with_parts
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import ImageTokens
from rollmesh.errors import InputError, first_line

# How a rendered chat ends: with the generation prompt ("reply"), inside the last message
# ("continue"), or after the last message ("closed").
Ending = Literal["reply", "continue", "closed"]

# MARKER is rendered as a message's content, to find where the template puts that content.
MARKER = "0123marker3210"
PLACEHOLDER_REPLY: Message = {"role": "assistant", "content": MARKER}
PLACEHOLDER_QUESTION: Message = {"role": "user", "content": "?"}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

# transformers gives templates a `strftime_now` that reads the clock, and does not let a caller
# replace it. This Jinja macro shadows it with one that formats a fixed time.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in time_codes %}{% set now.text = now.text.replace(code, value) %}"
    "{% endfor %}{{ now.text }}{% endmacro %}{{ '' }}"
)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any],
        now: datetime.datetime | None,
        open_images: Callable[[], ImageTokens] | None = None,
    ) -> None:
        """`variables` are default `chat_template_kwargs`, which each chat may override.

        `now`, if given, is the time that the template's `strftime_now` sees. `open_images` is
        called for a chat with images, and raises if the model cannot see them.
        """
        self._open_images = open_images
        self._tokenizer = tokenizer
        stored = tokenizer.chat_template or ""
        self.source: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        self.unused_variables: set[str] = set()  # variables that the template never mentions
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
        """Returns the chat as text, in which each image has all its tokens."""
        images = list_images(chat.messages)
        if not images:
            return self._apply(self._with_parts(chat) if self._needs_parts else chat, ending)
        if not self._open_images:
            raise InputError("it has an image, but this model is given only text. Remove it.")
        tokens = self._open_images()
        if not all(isinstance(image, Image) for image in images):
            raise InputError(
                "an image part holds no image. Put one in it, or in the row's `images` column."
            )
        return tokens.expand(self._apply(self._with_parts(chat), ending), images)

    @functools.cached_property
    def marks_generation(self) -> bool:
        """Whether the template has `{% generation %}` markers."""
        return bool(_GENERATION_TAG.search(self.source))

    def encode_with_marks(self, chat: Chat) -> tuple[list[int], list[bool]]:
        """Returns the ids of a closed chat without images, and which ones the markers enclose."""
        encoded = self._run(
            self._with_parts(chat),
            tokenize=True,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))

    def _with_parts(self, chat: Chat) -> Chat:
        return chat.with_messages(
            [
                with_parts(each)
                if isinstance(each.get("content"), str)
                and (self._needs_parts or each.get("images"))
                else each
                for each in chat.messages
            ]
        )

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether the template drops a content that is a string, as some vision models' do."""

        def is_shown(message: Message) -> bool:
            try:
                return MARKER in self._apply(Chat([message]), "reply")
            except InputError:
                return False

        question = PLACEHOLDER_QUESTION | {"content": MARKER}
        return not is_shown(question) and is_shown(with_parts(question))

    def _apply(self, chat: Chat, ending: Ending) -> str:
        text: str = self._run(
            chat,
            tokenize=False,
            add_generation_prompt=ending == "reply",
            continue_final_message=ending == "continue",
        )
        return text

    def _run(self, chat: Chat, **options: bool) -> Any:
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
            return self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, **variables, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refuses the messages: {first_line(error)}. Change "
                "them, or name another template in `chat_template`."
            ) from None

    def render_prompt(self, chat: Chat, *, continues: bool = False, shown: int = 0) -> str:
        """Renders the prompt for the next assistant turn, and checks that no message is dropped.

        With `continues`, the prompt ends inside the last message, as with `continue_final_message`.
        The check skips user and assistant messages, and the first `shown` messages, which an
        earlier call has covered.
        """
        text = self.render(chat, "continue" if continues else "reply")
        for index, message in enumerate(chat.messages[shown:], shown):
            role, content = message["role"], message["content"].strip()
            if role not in ("user", "assistant") and content not in text:
                self._require_rendered(chat, index)
        return text

    @functools.cached_property
    def footer(self) -> str:
        """The text that the template writes after the content of a final assistant turn."""
        return self._write_after_turn([])

    @functools.cached_property
    def turn_footer(self) -> str:
        """The start of `footer` that the template also writes when more messages follow."""
        continued = self._write_after_turn([PLACEHOLDER_QUESTION])
        return self.footer[: common_prefix_length([self.footer, continued])]

    def _write_after_turn(self, later: Messages) -> str:
        try:
            return self.render(
                Chat([PLACEHOLDER_QUESTION, PLACEHOLDER_REPLY, *later]), "closed"
            ).partition(MARKER)[2]
        except InputError:
            return ""  # rendering a real chat will report the error

    def _require_rendered(self, chat: Chat, index: int) -> None:
        """Raises if the template drops message `index`.

        A missing text is no proof, since a template may escape a message or show only recent ones.
        So this renders the chat up to that message, with a marker as its content.
        """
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
        """Rejects special tokens in messages, for a tokenizer with `sanitize_control_tokens`.

        That tokenizer would encode them as ordinary text, which is impossible once the chat has
        been rendered to one string.
        """
        given = json.dumps(chat, ensure_ascii=False, default=str)
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and token.content in given:
                raise InputError(
                    f"a message holds the special token {token.content}, and the tokenizer has "
                    "`sanitize_control_tokens` on. Remove the token."
                )


def find_hidden_tool(tools: list[Any] | None, text: str) -> str | None:
    """Returns the name of the first tool that the rendered `text` does not mention, or None."""
    return next((name for name in map(name_tool, tools or ()) if name not in text), None)


def common_prefix_length(sequences: Sequence[Sequence[object]]) -> int:
    columns = zip(*sequences, strict=False)
    differing = (
        at for at, column in enumerate(columns) if any(each != column[0] for each in column)
    )
    return next(differing, min(map(len, sequences)))
