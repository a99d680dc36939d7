"""Decodes the images that clients send, and encodes results as PNG and MP4."""

import base64
import io

import av
import numpy
import numpy.typing
from PIL import Image, ImageOps

from rollmesh.serving.errors import ApiError

_FORMATS = ["PNG", "JPEG", "WEBP"]
_DECODE_ERRORS = (OSError, ValueError, Image.DecompressionBombError)
_BAD_IMAGE_MESSAGE = (
    "`image` must be a whole PNG, JPEG or WebP file, in base64. Addresses are not fetched."
)


def check_image(text: str, max_pixels: int) -> bytes:
    """Returns the image file in a base64 string or `data:` URL, after checking its pixel count.

    The pixels are not decoded here, so the image stays compressed while its request is queued.
    """
    try:
        data = base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
        width, height = Image.open(io.BytesIO(data), formats=_FORMATS).size
    except _DECODE_ERRORS:
        raise ApiError(400, _BAD_IMAGE_MESSAGE, param="image") from None
    if width * height > max_pixels:
        message = f"`image` is {width}x{height}, but the server's --max-pixels is {max_pixels:,}."
        raise ApiError(400, message, param="image")
    return data


def read_image(data: bytes) -> Image.Image:
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_FORMATS)).convert(
            "RGB"
        )
    except _DECODE_ERRORS:
        raise ApiError(400, _BAD_IMAGE_MESSAGE) from None


def write_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def write_mp4(frames: numpy.typing.NDArray[numpy.float32], fps: int) -> bytes:
    """Encodes frames of shape [frames, height, width, 3], with values from 0 to 1, as H.264."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "12"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1  # otherwise the output would depend on the number of cores
        for frame in frames:
            pixels = (frame * 255).round().astype(numpy.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
