"""Reads a row's images, and puts those of its `image` or `images` column into its chat."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from rollmesh.config.data import DataConfig
from rollmesh.config.images import ImagesConfig
from rollmesh.data.chat.messages import IMAGE_MARK, Messages, list_images
from rollmesh.data.columns import RowValues, match_name
from rollmesh.data.images.reader import DatasetImageReader, Image
from rollmesh.errors import InputError

_COLUMNS = ("images", "image")
_SLOT = "<image>"  # how verl, LLaVA and LLaMA-Factory mark an image's place in a text
_IMAGE_NAME = re.compile(r"data:image/.*|.*\.(png|jpe?g|webp|gif|bmp|tiff?)\W*", re.I | re.S)


def find_image_columns(values: RowValues, settings: DataConfig) -> list[str]:
    named = settings.columns.images
    found = (match_name(values, name) for name in ([named] if named else _COLUMNS))
    return [name for name in found if name]


class RowImages:
    """Replaces the images in one data set's rows with `Image`s.

    `refusal` says why the model sees no images, or is None if it does.
    """

    def __init__(self, data: DataConfig, limits: ImagesConfig, refusal: str | None) -> None:
        self._data, self._refusal = data, refusal
        self._reader = DatasetImageReader(limits)
        self.has_image_column = False
        self.other_columns: set[str] = set()  # those with images that the model is not shown

    def read(self, values: RowValues, folder: Path | None) -> RowValues:
        """`folder` is that of the row's file, or None for a row in memory."""
        columns = find_image_columns(values, self._data)
        self.has_image_column |= bool(columns)
        if self._refusal:
            for name, value in values.items():
                is_listed = name in columns and _is_media(value)
                if is_listed or (folder is None and any(_list_pil_images(value))):
                    raise InputError(f"it has an image in `{name}`, but {self._refusal}")
            return values
        self._reader.begin_row(folder)
        read = {}
        for name, value in values.items():
            is_stored_image = isinstance(value, dict) and value.keys() == {"bytes", "path"}
            if name not in columns and (isinstance(value, PIL.Image.Image) or is_stored_image):
                self.other_columns.add(name)
            is_own = name in columns
            read[name] = (self._reader.read_column if is_own else self._reader.read_nested)(value)
        return read


def list_column_images(values: RowValues, columns: Sequence[str]) -> list[Image]:
    """Returns the images that `RowImages.read` has found in a row's image columns."""
    lists = [each if isinstance(each := values[name], list) else [each] for name in columns]
    lists = [each for each in lists if each and isinstance(each[0], Image)]
    if any(each != lists[0] for each in lists):
        raise InputError("its `image` and `images` differ. Name one in `data.columns.images`.")
    return lists[0] if lists else []


def place_images(messages: Messages, images: Sequence[Image]) -> Messages:
    """Puts a column's images into a chat, in order.

    They go to the image parts that are empty, and to each `<image>` in the text. If there is no
    such place, they go before the text of the user's first message.
    """
    messages = [_mark_slots(each) if each["role"] != "assistant" else each for each in messages]
    present = list_images(messages)
    slots = present.count(None)
    if not slots and present == list(images):
        return messages
    if not present:
        first = next((at for at, each in enumerate(messages) if each["role"] == "user"), None)
        if first is None:
            raise InputError("it has images, but no message of the user's for them. Add one.")
        content = IMAGE_MARK * len(images) + messages[first]["content"].replace(IMAGE_MARK, "")
        messages[first] = messages[first] | {"content": content, "images": list(images)}
        return messages
    if slots != len(images):
        raise InputError(
            f"its messages have places for {slots} images, but its column has {len(images)}. Give "
            f"each image one `{_SLOT}` or one empty image part."
        )
    rest = iter(images)
    return [
        each | {"images": [image or next(rest) for image in each["images"]]}
        if each.get("images")
        else each
        for each in messages
    ]


def _mark_slots(message: dict[str, Any]) -> dict[str, Any]:
    content: str = message["content"]
    if _SLOT not in content:
        return message
    own = iter(message.get("images") or ())
    if not message.get("images"):
        content = content.replace(IMAGE_MARK, "")
    places = re.findall(f"{_SLOT}|{IMAGE_MARK}", content)
    images = [None if place == _SLOT else next(own) for place in places]
    return message | {"content": content.replace(_SLOT, IMAGE_MARK), "images": images}


def _is_media(value: Any) -> bool:
    """Text need not be an image's path: a row's `image` may also name a container image."""
    if isinstance(value, str):
        return bool(_IMAGE_NAME.fullmatch(value))
    return isinstance(value, list | dict | bytes) and bool(value)


def _list_pil_images(value: Any) -> Iterator[PIL.Image.Image]:
    if isinstance(value, PIL.Image.Image):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _list_pil_images(each)
