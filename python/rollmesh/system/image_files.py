"""Decodes image files, in the formats that need no program besides Pillow."""

import io
import warnings

import PIL.Image
import PIL.ImageOps

from rollmesh.errors import InputError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the width and the height
_ORIENTATION = 0x0112

# `measure` has a limit of its own, which is lower.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


class TooManyPixelsError(InputError):
    """Its message has no remedy, since the name of the limit depends on the caller."""


def decode(content: bytes) -> PIL.Image.Image:
    """Returns the file's first frame, turned upright as its EXIF orientation says."""
    image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    PIL.ImageOps.exif_transpose(image, in_place=True)
    return image


def check_pixels(size: tuple[int, int], max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels:
        raise TooManyPixelsError(
            f"has {size[0]:,} x {size[1]:,} pixels, and the limit is {max_pixels:,}"
        )


def measure(content: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the width and the height that `decode` gives, and raises if it would fail.

    An image with too many pixels is refused from its header, before any is decoded.
    """
    try:
        image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        check_pixels(image.size, max_pixels)
        if image.format != "JPEG":
            return decode(content).size
        image.draft(None, (1, 1))  # at an eighth of the size, decoding is several times faster
        PIL.ImageOps.exif_transpose(image)
        is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS
        return (height, width) if is_sideways else (width, height)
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
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
