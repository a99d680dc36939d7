"""Reads a row's images, and puts those of its `image` or `images` column into its chat."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from rollmesh.config.data import DataConfig
from rollmesh.config.images import ImagesConfig
from rollmesh.data.chat.image_parts import read_image_parts
from rollmesh.data.chat.messages import IMAGE_MARK, Messages, is_message, list_images
from rollmesh.data.columns import RowValues, match_name, plain_name
from rollmesh.data.images.reader import DatasetImageReader, Image
from rollmesh.errors import InputError
from rollmesh.system import image_files

_COLUMNS = ("images", "image")
_SLOT = "<image>"  # how verl, LLaVA and LLaMA-Factory mark an image's place in a text
_IMAGE_NAME = re.compile(
    r"data:image/.*|.*\.(png|jpe?g|webp|gif|bmp|tiff?)(\W*|\?\S*)", re.I | re.S
)
_OPT_OUT = "set `data.columns.images: false`"


def find_image_columns(values: RowValues, settings: DataConfig) -> list[str]:
    named = settings.columns.images
    wanted = _COLUMNS if named is None else [named] if named else []
    return [name for name in (match_name(values, each) for each in wanted) if name]


class RowImages:
    """Replaces the images in one data set's rows with `Image`s.

    `refusal` says why the model sees no images, or is None if it does. `chat_columns` are the
    dotted names of the columns that may be read as messages.
    """

    def __init__(
        self,
        data: DataConfig,
        limits: ImagesConfig,
        refusal: str | None,
        chat_columns: Iterable[str],
    ) -> None:
        self._data, self._refusal = data, refusal
        self._is_opted_out = data.columns.images is False
        self._chat_columns = set(map(plain_name, chat_columns))
        self._reader = DatasetImageReader(limits)
        self.has_image_column = False
        self._unshown: set[str] = set()  # the columns with images that the model is not shown

    @property
    def warnings(self) -> list[str]:
        show = "use a vision model" if self._refusal else "name it in `data.columns.images`"
        return [
            f"the model is not shown the images in `{name}`. To show that column, {show}. If the "
            f"model needs no column's images, {_OPT_OUT}."
            for name in sorted(self._unshown)
            if not self._is_opted_out
        ]

    def read(self, values: RowValues, folder: Path | None) -> RowValues:
        """`folder` is that of the row's file, or None for a row in memory."""
        columns = find_image_columns(values, self._data)
        self.has_image_column |= bool(columns)
        self._reader.begin_row(folder)
        if self._refusal:
            for name in columns:
                self._check_unseen(name, values[name])
            if folder and not self._is_opted_out:
                return values
            return {name: self._read_unshown(name, value) for name, value in values.items()}
        read = {
            name: self._read_column(name, value)
            if name in columns
            else self._read_unshown(name, self._read_chats(name, value))
            for name, value in values.items()
        }
        # Beside an image that is shown, a file's name is most likely that image's.
        if not self._reader.count:
            self._unshown.update(name for name, value in values.items() if _names_image(value))
        return read

    def _check_unseen(self, name: str, value: Any) -> None:
        """Checks an image column for a model that sees no images. Only a mere name may stay."""
        if isinstance(value, str) and not self._data.columns.images:
            if _IMAGE_NAME.fullmatch(value):  # `image` may also name a container image
                self._unshown.add(name)
        elif isinstance(value, str | list | dict | bytes | PIL.Image.Image) and value:
            raise InputError(
                f"it has an image in `{name}`, but {self._refusal} If only rewards read the "
                f"column, {_OPT_OUT}."
            )

    def _read_column(self, name: str, value: Any) -> Image | list[Image] | None:
        try:
            return self._reader.read_column(value)
        except InputError as error:
            if self._data.columns.images:
                raise
            raise InputError(f"{error} If `{name}` is not for the model, {_OPT_OUT}.") from None

    def _read_chats(self, name: str, value: Any) -> Any:
        """Reads the image parts of the messages in a column, or in a key inside it."""
        if plain_name(name) in self._chat_columns:
            value = read_image_parts(value, self._reader.read)
        inner = f"{plain_name(name)}."
        if isinstance(value, dict) and any(each.startswith(inner) for each in self._chat_columns):
            read = {key: self._read_chats(f"{name}.{key}", each) for key, each in value.items()}
            return type(value)(read)
        return value

    def _read_unshown(self, column: str, value: Any) -> Any:
        """Reads the PIL images and the images of `datasets` that are left anywhere in a value.

        The row then does not hold their pixels, and the user's code gets PIL images.
        """
        # Unless the recipe mentions images, a text model's rewards get what the row has stored.
        reads_stored = not self._refusal or self._is_opted_out
        if isinstance(value, PIL.Image.Image) or (reads_stored and _is_stored_image(value)):
            self._unshown.add(column)
            return self._reader.read_uncounted(value, f"in `{column}`")
        if isinstance(value, list):
            return [self._read_unshown(column, each) for each in value]
        if isinstance(value, dict):
            read = {key: self._read_unshown(column, each) for key, each in value.items()}
            return type(value)(read)
        return value


def refuse_slots(
    texts: Iterable[str], values: RowValues, settings: DataConfig, *, sees_images: bool
) -> None:
    """Raises if one of a row's texts marks the place of an image that the model would not get.

    It is for the rows whose image columns are not shown to the model.
    """
    if settings.columns.images is False or not any(_SLOT in text for text in texts):
        return
    remedy = f"If `{_SLOT}` is plain text, {_OPT_OUT}."
    if sees_images:
        raise InputError(
            f"its text has `{_SLOT}`, but it has no image for that place. Name the column of "
            f"images in `data.columns.images`. {remedy}"
        )
    for name in find_image_columns(values, settings):
        if isinstance(values[name], str) and _IMAGE_NAME.fullmatch(values[name]):
            raise InputError(
                f"its text has `{_SLOT}` for the image in `{name}`, but the model is given only "
                f"text. Use a vision model. {remedy}"
            )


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


def _is_stored_image(value: Any) -> bool:
    """`datasets` stores its audio, videos and PDF files in the same form as its images."""
    if not isinstance(value, dict) or value.keys() != {"bytes", "path"}:
        return False
    if value["bytes"] is not None:
        return isinstance(value["bytes"], bytes) and image_files.has_signature(value["bytes"])
    path = value["path"]
    return isinstance(path, str) and "://" not in path and bool(_IMAGE_NAME.fullmatch(path))


def _names_image(value: Any) -> bool:
    """Whether a value holds an image's path, URL or bytes, other than in a sentence or a chat."""
    if isinstance(value, str):
        return " " not in value and bool(_IMAGE_NAME.fullmatch(value))
    if isinstance(value, bytes):
        return image_files.has_signature(value)
    if isinstance(value, dict):
        return not is_message(value) and any(map(_names_image, value.values()))
    return isinstance(value, list) and any(map(_names_image, value))
