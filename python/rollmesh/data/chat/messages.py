"""Normalises messages and tools from the formats of data sets to what chat templates read.

A normalised message has a `role` and a string `content`. It may have `reasoning_content`,
`tool_calls` whose arguments are objects, and `weight: 0` if it is not to be trained on. If it has
`images`, its content has an `IMAGE_MARK` at the place of each.
"""

import json
import re
from typing import Any, NamedTuple

from rollmesh.data.columns import JsonObject
from rollmesh.data.images.reader import PART_TYPES, find_content
from rollmesh.data.sources.json_rows import parse_if_json
from rollmesh.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

ROLES = ("system", "user", "assistant", "tool")
IMAGE_MARK = "\ufdd0"  # Unicode reserves this character for a program's own use
# This matches the start of a list of messages that is stored as text.
LISTED_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*['"](role|content|from|value|tool_calls|name)['"]\s*:"""
)
_ROLE_ALIASES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(
        ("function", "ipython", "observation", "function_response", "tool_response"), "tool"
    ),
}
# In ShareGPT files, a message with one of these roles holds the assistant's tool calls as JSON.
_CALLING_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# These are the names that OpenAI, Axolotl and ms-swift give the flag that puts a turn in the loss.
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_UNSUPPORTED_KEYS = (
    "audio", "image", "images", "video", "videos", "loss_scale", "train_detail", "training_detail",
)  # fmt: skip
_MESSAGE_FORM = 'Write {"role": "user", "content": "..."}.'


class Chat(NamedTuple):
    """The inputs of a chat template. `variables` are its `chat_template_kwargs`."""

    messages: Messages
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None

    def with_messages(self, messages: Messages) -> "Chat":
        return Chat(messages, self.tools, self.variables)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def is_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def list_images(messages: Messages) -> list[Any]:
    """Returns the images of a chat in order. An image part that is still empty gives None."""
    return [
        image
        for each in messages
        if each.get("images")
        for image in each["images"][: each["content"].count(IMAGE_MARK)]
    ]


def with_parts(message: Message) -> Message:
    """Returns the message with its content as a list of text and image parts."""
    images = list_images([message])
    texts = message["content"].split(IMAGE_MARK) if images else [message["content"]]
    parts = []
    for text, image in zip(texts, [*images, None], strict=True):
        parts += [{"type": "text", "text": text}] if text or not images else []
        parts += [{"type": "image", "image": image}] if image else []
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def read_messages(stored: list[Any], *, fills_nulls: bool = False) -> Messages:
    """Normalises a stored conversation.

    `fills_nulls` says that it comes from a format like Parquet, which gives every object the keys
    of all the others, set to null. Those keys are then dropped.
    """
    # A user message with `tool_calls: null` shows that such a format has filled in nulls earlier.
    fills_nulls = fills_nulls or any(
        is_message(each) and each.get("role") == "user" and each.get("tool_calls", ()) is None
        for each in stored
    )
    messages: Messages = []
    for number, each in enumerate(stored, 1):
        try:
            message = _read_message(without_nulls(each) if fills_nulls else each)
        except InputError as error:
            raise InputError(f"message {number} {error}") from None
        speaker = each.get("role") or each["from"]
        if speaker in _CALLING_ROLES and messages and messages[-1]["role"] == "assistant":
            # Merge tool calls into the preceding assistant message, since they are the same turn.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def read_tools(stored: Any) -> list[Any] | None:
    """Normalises a list of tool schemas. The list, or each schema, may be given as JSON text."""
    tools = parse_if_json(stored) or []
    tools = [parse_if_json(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) and name_tool(tool) for tool in tools):
        raise InputError(
            "`tools` is no list of JSON schemas that each have a name. Write "
            '[{"type": "function", "function": {"name": "...", "parameters": {...}}}].'
        )
    return [without_nulls(tool, keep=("default", "const")) for tool in tools] or None


def name_tool(tool: dict[str, Any]) -> str:
    function = tool.get("function") or tool
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Drops the keys whose value is null, at any depth, except for those named in `keep`."""
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if not isinstance(value, dict) or isinstance(value, JsonObject):
        return value
    return {
        key: without_nulls(item, keep)
        for key, item in value.items()
        if item is not None or key in keep
    }


def _read_message(stored: Any) -> Message:
    if not is_message(stored):
        raise InputError(f"has no `role`. {_MESSAGE_FORM}")
    rest = {key: value for key, value in stored.items() if value is not None}
    for key in _UNSUPPORTED_KEYS:
        if rest.get(key):
            raise InputError(f"has `{key}`, which is not supported. Remove it.")
    speaker = _pop_field(rest, "role", "from")
    role = speaker.casefold() if speaker.casefold() in ROLES else speaker
    role = _ROLE_ALIASES.get(speaker.casefold(), role)
    content = _pop_field(rest, "content", "value")
    calls = parse_if_json(_pop_field(rest, "tool_calls", "function_call"))
    if speaker in _CALLING_ROLES:
        role, content, calls = "assistant", "", parse_if_json(content) or [None]
    content = _pop_field(rest, "refusal") or content
    reasoning = _pop_field(rest, *_REASONING_KEYS)
    if content is None and not calls and not reasoning:
        raise InputError(f"has no `content`. {_MESSAGE_FORM}")
    text, thoughts, images = _read_content(content, role)
    if not isinstance(reasoning or "", str):
        raise InputError("has reasoning that is not text. Write it as a string.")

    message: Message = {"role": role, "content": text}
    if reasoning or thoughts:
        message["reasoning_content"] = reasoning or thoughts
    if calls:
        message["tool_calls"] = [
            _read_call(call) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if _is_excluded_from_loss(rest, role):
        message["weight"] = 0
    return message | rest | ({"images": images} if images else {})


def _pop_field(fields: dict[str, Any], *names: str) -> Any:
    """Removes all aliases of a field from `fields`, and returns the first non-empty value."""
    values = [fields.pop(name) for name in names if name in fields]
    return next(filter(None, values), values[0] if values else None)


def _read_content(content: Any, role: str) -> tuple[str, str, list[Any]]:
    """Returns the text, the reasoning and the images of a string or a list of parts."""
    if content is None or isinstance(content, str):
        return content or "", "", []
    if not is_parts(content):
        if role == "tool" or isinstance(content, int | float):
            return json.dumps(content, ensure_ascii=False), "", []
        raise InputError(f"has a `content` that is not text. {_MESSAGE_FORM}")
    texts, thoughts, images = [], [], []
    for part in content:
        kind = str(part.get("type") or "text")
        text = part.get("text") or part.get(kind) or ""
        if kind in PART_TYPES and role != "assistant":
            images.append(find_content(part))
            texts.append(IMAGE_MARK)
        elif isinstance(text, str) and kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(text)
        elif isinstance(text, str) and kind in _REASONING_KEYS:
            thoughts.append(text)
        else:
            read = "only text is read" if role == "assistant" else "only text and images are read"
            raise InputError(f"has a part of the type `{kind}`, but {read}. Remove it.")
    joined = "".join(texts)
    if images and joined.count(IMAGE_MARK) > len(images):
        raise InputError("has the noncharacter U+FDD0 in its text. Remove it.")
    return joined, "".join(thoughts), images


def _read_call(stored: Any) -> dict[str, Any]:
    call = parse_if_json(stored)
    if not isinstance(call, dict) or not name_tool(call):
        raise InputError(
            "has a tool call with no name. Write "
            '{"type": "function", "function": {"name": "...", "arguments": {...}}}.'
        )
    function = call.get("function") or call
    given = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    # Arguments that are invalid JSON stay a string. Such a call can be context, but not a target.
    arguments = parsed if isinstance(parsed := parse_if_json(given), dict) else given
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": {"name": name_tool(call), "arguments": arguments},
    }


def _is_excluded_from_loss(fields: dict[str, Any], role: str) -> bool:
    weights = {key: fields.pop(key) for key in _WEIGHT_KEYS if key in fields}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise InputError(
                f"has the `{key}` {weight!r}, but a turn either counts or does not. Write 1 or 0."
            )
        if weight and role != "assistant":
            raise InputError(
                f"is the {role}'s and has `{key}` set, but only the assistant's turns are trained "
                "on. Remove the key."
            )
    return role == "assistant" and not all(weights.values())
