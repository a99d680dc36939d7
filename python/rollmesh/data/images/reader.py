"""Checks the images of a row or a chat, and replaces each with a small `Image`."""

import base64
import contextlib
import dataclasses
import hashlib
import os
import stat
import tempfile
import urllib.parse
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import PIL.Image

from rollmesh.config.images import ImagesConfig
from rollmesh.data.sources.json_rows import parse_if_json
from rollmesh.errors import InputError
from rollmesh.system import image_files

PART_TYPES = ("image", "image_url", "input_image")
# The keys under which transformers, `datasets`, OpenAI and verl put an image in an object.
_CONTENT_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "file_id")
_RESIZING_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_LONGEST_NAME = 200


@dataclasses.dataclass(frozen=True, slots=True)
class Image:
    """An image file that has been checked. It does not hold the pixels, and `read` gets the file.

    The user's code runs in other processes, where the object arrives as a PIL image.
    """

    digest: str  # the file's SHA-256
    size: tuple[int, int]
    read: Callable[[], bytes] = dataclasses.field(repr=False, compare=False)

    @property
    def key(self) -> int:
        """The number by which the engine knows the image."""
        return int.from_bytes(bytes.fromhex(self.digest[:16]), signed=True)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return image_files.decode, (self.read(),)


def name_key(key: int) -> str:
    """Returns the first digits of the SHA-256 of the image that has this `Image.key`."""
    return key.to_bytes(8, signed=True).hex()


def find_content(holder: dict[str, Any]) -> Any:
    """Returns the image in an object, as it is given there, or None if the object has none."""
    key = next((key for key in _CONTENT_KEYS if holder.get(key) not in (None, "", {})), None)
    if key == "base64":
        return f"data:;base64,{holder[key]}"
    content = holder[key] if key else None
    return find_content(content) if isinstance(content, dict) else content


class ImageReader:
    """Reads images from paths, bytes, data URLs and PIL images, within the settings' limits."""

    # The settings that raise each limit, as error messages name them.
    size_limit, pixel_limit = "`images.max_mib`", "`images.max_pixels`"
    count_limit = "`images.max_count`"

    def __init__(self, settings: ImagesConfig) -> None:
        self.max_bytes = int(settings.max_mib * 2**20)
        self._settings = settings
        self._known: dict[str, Image] = {}  # by digest
        self._folder = Path.cwd()
        self.count = 0  # the images that `read` has been given since `begin_row`

    def begin_row(self, folder: Path | None = None) -> None:
        """Starts to count images anew. Their paths are relative to `folder`."""
        self._folder, self.count = folder or Path.cwd(), 0

    def read_column(self, value: Any) -> Image | list[Image] | None:
        """Reads a column that holds an image, a list of images, or nothing."""
        if isinstance(value, str) and value.lstrip().startswith("["):
            # A CSV file, for one, holds a list as JSON text. Any other text is a path.
            with contextlib.suppress(InputError):
                value = parse_if_json(value)
        if isinstance(value, list):
            return [self.read(each) for each in value]
        return None if value in (None, "") else self.read(value)

    def read(self, given: Any) -> Image:
        """Reads an image that the model is shown."""
        if isinstance(given, Image):
            return given
        self.count += 1
        if self.count > self._settings.max_count:
            raise InputError(
                f"it has over {self._settings.max_count} images. Remove some, or raise "
                f"{self.count_limit}."
            )
        return self.read_uncounted(given, str(self.count))

    def read_uncounted(self, given: Any, label: str) -> Image:
        """`label` stands for the image in an error message, if it has no path or URL."""
        content = find_content(given) if isinstance(given, dict) else given
        is_named = isinstance(content, str) and not content.startswith("data:")
        name = content[:_LONGEST_NAME] if is_named else label
        try:
            for key in _RESIZING_KEYS if isinstance(given, dict) else ():
                if given.get(key):
                    raise InputError(
                        f"has `{key}`, but all images are resized alike. Remove the key, and see "
                        "`images.processor`"
                    )
            return self._read_content(content)
        except image_files.TooManyPixelsError as error:
            remedy = f"Scale it down, or raise {self.pixel_limit}."
            raise InputError(f"image {name} {error}. {remedy}") from None
        except InputError as error:
            raise InputError(f"image {name} {error}.") from None

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise InputError(
                f"takes over {self._settings.max_mib:g} MiB. Compress it, or raise "
                f"{self.size_limit}"
            )

    def fetch(self, url: str) -> bytes:
        raise InputError("is a URL, and none is fetched. Download it, and give its path")

    def locate(self, name: str) -> Path:
        return self._folder / os.path.expanduser(name)

    def _read_content(self, content: Any) -> Image:
        path = None
        if isinstance(content, PIL.Image.Image):
            image_files.check_pixels(content.size, self._settings.max_pixels)
            # Decoding an image that has only been opened would leave its pixels in the caller's
            # object.
            is_unread = getattr(content, "tile", None) and content.tell() == 0
            name = getattr(content, "filename", "") if is_unread else ""
            content = os.path.abspath(name) if name else image_files.encode(content)
        if isinstance(content, str) and content.startswith("data:"):
            content = self._decode_data_url(content)
        elif isinstance(content, str) and content.lower().startswith(("http://", "https://")):
            content = self.fetch(content)
        elif isinstance(content, str):
            is_url = content.startswith("file://")
            path = self.locate(urllib.parse.unquote(content[7:]) if is_url else content)
            content = self._read_file(path)
        if not isinstance(content, bytes):
            raise InputError("is no path, bytes, data URL or PIL image. Give one of these")
        self.check_size(len(content))
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._known:
            size = self._measure(content)
            self._known[digest] = Image(digest, size, self._remember(content, path, digest))
        return self._known[digest]

    def _measure(self, content: bytes) -> tuple[int, int]:
        return image_files.measure(content, self._settings.max_pixels)

    def _remember(self, content: bytes, path: Path | None, digest: str) -> Callable[[], bytes]:
        """Returns a function that gets a file again. `path` is where it was read, if anywhere."""
        return lambda: content

    def _decode_data_url(self, url: str) -> bytes:
        header, _, text = url.partition(",")
        self.check_size(len(text) * 3 // 4 - 2)
        try:
            if header.endswith(";base64"):
                return base64.b64decode(text)
        except ValueError:
            pass
        raise InputError("is no data URL in base64. Write data:image/png;base64,...")

    def _read_file(self, path: Path) -> bytes:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError("is not a regular file. Correct the path")
            self.check_size(status.st_size)
            with path.open("rb") as file:
                return file.read(self.max_bytes + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            shown = str(path)[:_LONGEST_NAME]
            raise InputError(f"cannot be read at {shown} ({reason}). Correct the path") from None


class DatasetImageReader(ImageReader):
    """Keeps no image in memory. One that has a path is read from there again when it is needed, and
    the others wait in a temporary file."""

    _spool: Any = None

    def _remember(self, content: bytes, path: Path | None, digest: str) -> Callable[[], bytes]:
        if path:
            return lambda: self._read_again(path, digest)
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        offset, size = self._spool.tell(), len(content)
        self._spool.write(content)
        self._spool.flush()
        return lambda: os.pread(self._spool.fileno(), size, offset)

    def _read_again(self, path: Path, digest: str) -> bytes:
        try:
            content = self._read_file(path)
        except InputError as error:
            raise InputError(f"image {path.name} {error}.") from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"image {path} has changed since the run read it. Restore it.")
        return content
