"""Finds the image parts of a conversation as it is stored, before it is normalised."""

from collections.abc import Callable
from typing import Any

from rollmesh.data.chat.messages import LISTED_MESSAGES, is_message, is_parts
from rollmesh.data.images.reader import PART_TYPES, Image, find_content
from rollmesh.data.sources.json_rows import parse_if_json


def read_image_parts(stored: Any, read: Callable[[dict[str, Any]], Image]) -> Any:
    """Returns a message, or a list of them, with `read(part)` in each image part of its content.

    The list may be JSON text. Any other value is returned as it is, and so is whatever only looks
    like an image part inside a text, a tool call or a message's other keys.
    """
    if isinstance(stored, str):
        has_parts = LISTED_MESSAGES.match(stored) and "image" in stored
        parsed = parse_if_json(stored) if has_parts else None
        if not isinstance(parsed, list) or not all(map(is_message, parsed)):
            return stored
        messages = read_image_parts(parsed, read)
        return stored if messages == parsed else messages
    if isinstance(stored, list):
        return [read_image_parts(each, read) if is_message(each) else each for each in stored]
    if not is_message(stored):
        return stored
    contents = {
        key: [
            {"type": "image", "image": read(part)}
            if part.get("type") in PART_TYPES and find_content(part) is not None
            else part
            for part in stored[key]
        ]
        for key in ("content", "value")
        if is_parts(stored.get(key))
    }
    return type(stored)(stored | contents)
