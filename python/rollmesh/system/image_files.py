"""Decodes image files, in the formats that need no program besides Pillow."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator

import PIL.Image
import PIL.ImageOps

from rollmesh.errors import InputError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*", re.S
)
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the width and the height
_ORIENTATION = 0x0112

# `measure` has a limit of its own, which is lower.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


class TooManyPixelsError(InputError):
    """Its message has no remedy, since the name of the limit depends on the caller."""


def has_signature(content: bytes) -> bool:
    """Returns whether the bytes begin as a file in one of the formats does."""
    return bool(_SIGNATURE.match(content))


def decode(content: bytes, size: tuple[int, int] | None = None) -> PIL.Image.Image:
    """Returns the file's first frame, turned upright as its EXIF orientation says, and then scaled
    to `size` if that is given."""
    image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    PIL.ImageOps.exif_transpose(image, in_place=True)
    if size is None or size == image.size:
        return image
    return _convert(image, ("L", "LA", "RGB", "RGBA")).resize(size, PIL.Image.Resampling.BICUBIC)


def check_pixels(size: tuple[int, int], max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels:
        raise TooManyPixelsError(
            f"has {size[0]:,} x {size[1]:,} pixels, and the limit is {max_pixels:,}"
        )


def read_header_size(content: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the size that `measure` would, as far as the header tells. It decodes nothing."""
    with _opening(content, max_pixels) as image:
        # Pillow would decode a PNG file to look for an orientation after its pixels.
        return _upright_size(image) if "exif" in image.info else image.size


def measure(content: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the width and the height that `decode` gives, and raises if it would fail.

    An image with too many pixels is refused from its header, before any is decoded.
    """
    with _opening(content, max_pixels) as image:
        if image.format != "JPEG":
            return decode(content).size
        size = _upright_size(image)
        image.draft(None, (1, 1))  # at an eighth of the size, decoding is several times faster
        PIL.ImageOps.exif_transpose(image)
        return size


def _upright_size(image: PIL.Image.Image) -> tuple[int, int]:
    is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS
    return (image.height, image.width) if is_sideways else image.size


@contextlib.contextmanager
def _opening(content: bytes, max_pixels: int) -> Iterator[PIL.Image.Image]:
    """Yields a file whose header has been read, and turns Pillow's errors into `InputError`s."""
    try:
        image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        check_pixels(image.size, max_pixels)
        yield image
    except TooManyPixelsError:
        raise
    except PIL.Image.DecompressionBombError:
        raise TooManyPixelsError(f"has more pixels than the limit of {max_pixels:,}") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"is no {', '.join(_FORMATS)} file. Convert it to one") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"is damaged ({first_line(error)}). Replace it") from None


def encode(image: PIL.Image.Image) -> bytes:
    """Returns a PNG file with the image's pixels, upright."""
    image = _convert(PIL.ImageOps.exif_transpose(image), ("1", "L", "LA", "P", "RGB", "RGBA"))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _convert(image: PIL.Image.Image, modes: tuple[str, ...]) -> PIL.Image.Image:
    """Converts an image that has none of `modes` to RGB or RGBA."""
    if image.mode in modes:
        return image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
