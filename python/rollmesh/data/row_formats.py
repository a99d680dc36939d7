"""Interprets a row's columns in the common formats, such as Alpaca, ShareGPT and OpenAI.

A well-known column that would change what the model learns, such as `system` or `weight`, is used
or rejected, and not silently ignored.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rollmesh.config.data import DataConfig
from rollmesh.data.chat.messages import (
    LISTED_MESSAGES,
    Chat,
    Messages,
    is_message,
    list_images,
    read_messages,
    read_tools,
    without_nulls,
)
from rollmesh.data.chat.template import find_hidden_tool
from rollmesh.data.columns import RowValues, find_column, look_up, plain_name
from rollmesh.data.image_columns import (
    find_image_columns,
    list_column_images,
    place_images,
    refuse_slots,
)
from rollmesh.data.images.reader import Image
from rollmesh.data.sources.json_rows import parse_if_json
from rollmesh.errors import InputError

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")
COMPLETION_COLUMNS = ("completion", "response", "answer", "solution", "output")
# The last three come from OpenAI's preference files, request logs and batch files.
CONVERSATION_COLUMNS = (
    "messages", "conversations", "conversation", "input.messages", "request.messages",
    "body.messages",
)  # fmt: skip
# These are the names of a preference pair's columns in OpenAI's fine-tuning files.
PAIR_ALIASES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
_CHOICES_COLUMNS = ("choices", "response.choices", "response.body.choices")
_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
# `refuse_weights` rejects a number or a list in one of these columns, unless it is the value here.
_UNSUPPORTED_COLUMNS = {
    "weight": 1, "sample_weight": 1, "loss_weight": 1, "margin": 0, "loss_mask": None,
    "completion_mask": None, "assistant_masks": None,
}  # fmt: skip

TextOrMessages = str | Messages


class RowPrompt(NamedTuple):
    """`text` is the row's prompt as stored. `chat` is None if no chat template is applied."""

    text: TextOrMessages
    chat: Chat | None


class RowReader:
    """Reads one row, and records in `read_columns` which columns it has used."""

    def __init__(
        self,
        values: RowValues,
        settings: DataConfig,
        *,
        has_template: bool,
        fills_nulls: bool = False,
        sees_images: bool = False,
    ) -> None:
        self.read_columns: set[str] = set()
        self._values = values
        self._settings = settings
        self._has_template = has_template
        self._fills_nulls = fills_nulls
        self._sees_images = sees_images
        self._names = {plain_name(name): name for name in values}
        # In OpenAI's nested formats, keys such as `tools` are beside `messages` in one object.
        nested = (values[name] for name in ("input", "request", "body") if name in values)
        self._nested_request = next(
            (each for each in nested if isinstance(each, dict) and "messages" in each), {}
        )
        for name in _MEDIA_COLUMNS:
            if isinstance(media := self.read_value(name), list | dict | bytes) and media:
                raise InputError(
                    f"it has `{name}`, but only text and images are read. Remove the column."
                )
        self._image_columns = find_image_columns(values, settings) if sees_images else []
        self.read_columns.update(self._image_columns)
        self._column_images = list_column_images(values, self._image_columns)
        self.images: list[Image] | None = None  # what `note_images` has been shown

    def find(self, candidates: Sequence[str]) -> str | None:
        """Returns the row's own name for the first of `candidates` that it has, or None."""
        present = [
            name
            for name in candidates
            if name in self._values or plain_name(name.partition(".")[0]) in self._names
        ]
        return find_column(self._values, present) if present else None

    @property
    def has_column_images(self) -> bool:
        return bool(self._column_images)

    def peek(self, column: str) -> Any:
        """Returns a column's value as it is stored, or None. It does not count as read."""
        return look_up(self._values, column)

    def read_value(self, column: str) -> Any:
        """Returns an optional column as it is stored, or that key of a nested OpenAI request."""
        if column not in self._names:
            return self._nested_request.get(column)
        self.read_columns.add(self._names[column])
        return self.peek(column)

    def has_value(self, column: str) -> bool:
        return self.peek(column) not in (None, "", [])

    def find_prompt(self) -> str | None:
        named = self._settings.columns.prompt
        if named:
            return self.find([named]) or named
        return self.find(PROMPT_COLUMNS) or self.find([*CONVERSATION_COLUMNS, "input"])

    def read_prompt(self, column: str | None = None, tools: Sequence[Any] = ()) -> RowPrompt:
        """Reads the prompt. `tools` are the recipe's tools, which replace any in the row."""
        column = column or self.find_prompt() or PROMPT_COLUMNS[0]
        text = self.read_text(column, "prompt")
        is_named = bool(self._settings.columns.prompt)
        if isinstance(text, str) and plain_name(column) == "instruction":  # the Alpaca format
            parts = (self.read_value(name) for name in ("input", "context"))
            text = "\n\n".join([text, *(str(part) for part in parts if part not in (None, ""))])
            if not is_named and self._has_template:
                return RowPrompt(text, self.make_chat(text, tools))
            text += "" if is_named else "\n\n"
        elif not is_named and plain_name(column) in CONVERSATION_COLUMNS and is_answered(text):
            raise InputError(
                f"`{column}` ends with the assistant's message, so it is no prompt. Remove that "
                f"message, or set `data.columns.prompt: {column}` to have the model continue it."
            )
        if tools or self.is_chat(text):
            return RowPrompt(text, self.make_chat(text, tools))
        return RowPrompt(text, None)

    def read_text(self, column: str, key: str) -> TextOrMessages:
        """Reads a string or messages. Errors suggest setting `data.columns.<key>`."""
        values = self._values
        value = look_up(values, column)
        if value is None and not find_column(values, [column]):
            for name, rows in values.items():
                if (
                    isinstance(rows, list)
                    and rows
                    and isinstance(rows[0], dict)
                    and column in rows[0]
                ):
                    raise InputError(
                        f"the rows seem to lie inside `{name}`. Save that list as the whole file."
                    )
            raise InputError(
                f"there is no `{column}` column, only {', '.join(values) or 'an empty row'}. "
                f"Name the right one in `data.columns.{key}`."
            )
        self.read_columns.add(column if column in values else column.partition(".")[0])
        return read_text(value, column, fills_nulls=self._fills_nulls)

    def read_answer(self, column: str, key: str) -> TextOrMessages:
        """Reads a completion's text or messages. It may be empty, and a number becomes text."""
        answer = look_up(self._values, column)
        if isinstance(answer, int | float) or (not answer and find_column(self._values, [column])):
            self.read_columns.add(column)
            return str(answer) if isinstance(answer, int | float) else ""
        return self.read_text(column, key)

    def read_logged_reply(self) -> Messages:
        """Returns the assistant's reply if the row is a logged OpenAI response, and else []."""
        column = self.find(_CHOICES_COLUMNS)
        choices = look_up(self._values, column) if column else None
        if not column or not isinstance(choices, list) or not choices:
            return []
        if not isinstance(choices[0], dict) or "message" not in choices[0]:
            return []  # here `choices` holds a multiple-choice question's options
        if len(choices) > 1:
            raise InputError(f"`{column}` has {len(choices)} answers. Give each a row of its own.")
        if (reason := choices[0].get("finish_reason")) in ("length", "content_filter"):
            raise InputError(
                f"its answer was cut off ({reason}), so it would teach the model to stop early. "
                "Remove the row."
            )
        self.read_columns.add(column.partition(".")[0])
        return read_messages([choices[0]["message"]], fills_nulls=self._fills_nulls)

    def is_chat(self, *texts: TextOrMessages) -> bool:
        settings = self._settings
        is_asked_for = settings.chat or settings.system or self._column_images
        return bool(is_asked_for or any(isinstance(text, list) for text in texts))

    def make_chat(self, text: TextOrMessages, tools: Sequence[Any] = ()) -> Chat:
        """Builds a chat from `text` and the row's system prompt, history, images, tools and
        variables."""
        messages = as_messages(text, "user")
        has_system = messages[0]["role"] == "system"
        system = self._read_system()
        if system and has_system and system.strip() not in messages[0]["content"]:
            raise InputError("its `system` column and its system message differ. Remove one.")
        system = system or self._settings.system
        start = messages[:1] if has_system else as_messages(system, "system") if system else []
        messages = [*start, *self._read_history(), *messages[has_system:]]
        return Chat(
            self.place_images(messages),
            list(tools) or self._read_tools(),
            self._read_variables_and_documents(),
        )

    def place_images(self, messages: Messages) -> Messages:
        """Puts the images of the row's column into normalised messages."""
        if self._image_columns:
            return place_images(messages, self._column_images)
        self._refuse_slots(each["content"] for each in messages if each["role"] != "assistant")
        return messages

    def read_variables(self) -> dict[str, Any]:
        """Reads the row's `chat_template_kwargs`."""
        variables = self._read_json("chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise InputError(
                '`chat_template_kwargs` is no object. Write it as {"enable_thinking": false}.'
            )
        return variables

    def note_images(self, chat: Chat) -> None:
        """Records the images of a whole conversation. Both of a pair's must have the same."""
        images = list_images(chat.messages)
        if self.images not in (None, images):
            raise InputError("its two answers come with different images. Put them in the prompt.")
        self.images = images

    def refuse_images(self, reason: str) -> None:
        """Raises if the row's column has images. `reason` says why the row is no chat."""
        if self._column_images:
            raise InputError(
                f"it has images, which only a chat can show to the model, but {reason}. Give a "
                "prompt and an answer, or messages."
            )

    def require_plain(self, text: str) -> None:
        """Raises if the row has a system prompt, history, tools or images that `text` lacks."""
        self.refuse_images("its text is one plain string")
        self._refuse_slots([text])
        system = self._read_system()
        lacks = {
            "system": system and system.strip() not in text,
            "history": any(each["content"].strip() not in text for each in self._read_history()),
            "tools": self._has_schemas() and find_hidden_tool(self._read_tools(), text),
        }
        for name in filter(lacks.get, lacks):
            raise InputError(
                f"it has `{name}`, which only a chat can show to the model, but its text is a "
                "plain string. Set `data.chat: true`, or remove the column."
            )

    def refuse_weights(self) -> None:
        """Rejects columns that weight rows or tokens, which SFT and DPO do not implement.

        RL does not call this, because reward functions may read such columns.
        """
        for name, neutral in _UNSUPPORTED_COLUMNS.items():
            if self._names.get(name) in self.read_columns:  # a mask beside `input_ids`
                continue
            value = self.read_value(name)
            if isinstance(value, int | float | list) and value not in (neutral, []):
                raise InputError(
                    f"it has `{name}`, but rows and tokens cannot be weighted. Remove the column, "
                    "or leave single turns out with `weight: 0` in their messages."
                )
        if self._values.get(self._names.get("label", "")) is False:
            raise InputError(
                "its `label` is false, which marks a bad answer. Remove such rows, or the column."
            )

    def _refuse_slots(self, texts: Iterable[str]) -> None:
        refuse_slots(texts, self._values, self._settings, sees_images=self._sees_images)

    def _read_system(self) -> str | None:
        system = self.read_value("system") or self.read_value("system_prompt")
        return system if isinstance(system, str) and system.strip() else None

    def _read_history(self) -> Messages:
        """Reads Alpaca's `history` column, whose earlier turns are [question, answer] pairs."""
        history = parse_if_json(self.read_value("history"))
        if not isinstance(history, list):
            return []
        if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [
                {"role": role, "content": text}
                for pair in history
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        return (
            read_messages(history, fills_nulls=self._fills_nulls)
            if any(map(is_message, history))
            else []
        )

    def _has_schemas(self) -> bool:
        tools = parse_if_json(self.read_value("tools"))
        return isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)

    def _read_tools(self) -> list[Any] | None:
        if tools := read_tools(self._read_json("tools")):
            return tools
        functions = self._read_json("functions")  # OpenAI's older name
        if isinstance(functions, list) and all(isinstance(each, dict) for each in functions):
            return read_tools([{"type": "function", "function": each} for each in functions])
        return None

    def _read_variables_and_documents(self) -> dict[str, Any] | None:
        variables = self.read_variables()
        documents = self._read_json("documents")
        if isinstance(documents, list) and documents and isinstance(documents[0], dict):
            variables = variables | {"documents": documents}
        return {key: value for key, value in variables.items() if value is not None} or None

    def _read_json(self, name: str) -> Any:
        """Reads a column that may be JSON text. Nulls inside such text are real, and are kept."""
        value = self.read_value(name)
        return parse_if_json(without_nulls(value) if self._fills_nulls else value)


def list_text_columns(settings: DataConfig) -> list[str]:
    """Lists the column names that identify a CSV file's header line.

    The first of them that the file has is always read as text, never as numbers.
    """
    columns = settings.columns
    prompts = [columns.prompt] if columns.prompt else [*PROMPT_COLUMNS, "input"]
    wholes = [columns.messages] if columns.messages else [*CONVERSATION_COLUMNS[:3], "text"]
    return [*prompts, *wholes, columns.chosen, columns.rejected]


def list_chat_columns(settings: DataConfig) -> list[str]:
    """Lists the dotted names of the columns that may be read as messages."""
    completion = settings.columns.completion
    return [
        *list_text_columns(settings),
        *CONVERSATION_COLUMNS,
        *PROMPT_COLUMNS,
        *([completion] if completion else COMPLETION_COLUMNS),
        *PAIR_ALIASES.values(),
        "history",
    ]


def read_text(value: Any, column: str, *, fills_nulls: bool = False) -> TextOrMessages:
    if not value:
        raise InputError(f"`{column}` is empty. Fill it in, or remove the row.")
    if isinstance(value, str):
        if not LISTED_MESSAGES.match(value):
            return value
        parsed = parse_if_json(value)
        if isinstance(parsed, list) and all(map(is_message, parsed)):
            value, fills_nulls = parsed, False
        elif re.match(r"""\s*\[\s*\{\s*'(role|content|from)'""", value):
            raise InputError(
                f"`{column}` is a list of messages printed as text. Save the rows as JSON "
                "Lines or Parquet, which keep lists."
            )
        else:
            return value
    if is_message(value):
        value = [value]
    if isinstance(value, dict) and "0" in value:
        raise InputError(
            f"`{column}` holds a whole column, as pandas writes it by default. Save the file with "
            '`to_json(orient="records")`.'
        )
    if not isinstance(value, list) or not all(isinstance(m, dict) for m in value):
        raise InputError(
            f"`{column}` is neither text nor a list of messages. Write a string, or "
            '[{"role": "user", "content": "..."}].'
        )
    try:
        return read_messages(value, fills_nulls=fills_nulls)
    except InputError as error:
        raise InputError(f"`{column}` is neither text nor a list of messages: {error}") from None


def as_messages(text: TextOrMessages, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_answered(text: TextOrMessages) -> bool:
    """Returns whether `text` is a list of messages that ends with the assistant's."""
    return not isinstance(text, str) and text[-1]["role"] == "assistant"
