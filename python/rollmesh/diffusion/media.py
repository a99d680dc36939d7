"""PNG and MP4."""

import base64
import io

import av
import numpy
import numpy.typing
import torch
from PIL import Image, ImageOps

from rollmesh.serving.errors import ApiError


def read_image(text: str, max_pixels: int) -> torch.Tensor:
    """From base64, or a data: URL. The result is [height, width, 3] bytes."""
    try:
        data = base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"]) as image:
            if image.width * image.height > max_pixels:
                raise ApiError(
                    400,
                    f"`image` is {image.width}x{image.height}, but the server's --max-pixels is "
                    f"{max_pixels:,}.",
                    param="image",
                )
            return torch.from_numpy(numpy.array(ImageOps.exif_transpose(image).convert("RGB")))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ApiError(
            400,
            "`image` must be a whole PNG, JPEG or WebP file, in base64. Addresses are not fetched.",
            param="image",
        ) from None


def write_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def write_mp4(frames: numpy.typing.NDArray[numpy.float32], fps: int) -> bytes:
    """H.264, from [frames, height, width, 3] in 0 to 1."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "12"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1  # or the bytes would depend on the cores
        for frame in frames:
            pixels = (frame * 255).round().astype(numpy.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
