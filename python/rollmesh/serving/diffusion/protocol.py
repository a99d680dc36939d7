"""Defines the request schemas for generating images and videos."""

import re
import secrets
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from rollmesh.serving.errors import ApiError, RequestBody

Prompt = Annotated[str, Field(max_length=32_000)]


class ImageRequest(RequestBody):
    prompt: Prompt
    negative_prompt: Prompt = ""
    size: str = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63, default_factory=lambda: secrets.randbits(32))]
    steps: Annotated[
        int, Field(ge=1, le=500, validation_alias=AliasChoices("steps", "num_inference_steps"))
    ] = 50
    guidance_scale: Annotated[float, Field(ge=0, le=100)] = 7.5
    # These fields of OpenAI's API are accepted only with values that do not change the image.
    background: Literal["auto", "opaque"] = Field("auto", exclude=True)
    moderation: Literal["auto"] = Field("auto", exclude=True)
    output_compression: int = Field(100, exclude=True)  # PNG is lossless at every level
    partial_images: Literal[0] = Field(0, exclude=True)

    def to_inputs(self, default: tuple[int, int], multiple: int, max_pixels: int) -> dict[str, Any]:
        """Returns the first stage's inputs, with `size` parsed into `width` and `height`.

        Both must be divisible by `multiple`. `default` is the (width, height) for the size "auto".
        """
        found = re.fullmatch(r"(\d{1,6})x(\d{1,6})", self.size, re.ASCII)
        if not found and self.size != "auto":
            raise ApiError(
                400,
                f"`size` must be WIDTHxHEIGHT, such as {default[0]}x{default[1]}.",
                param="size",
            )
        width, height = (int(found[1]), int(found[2])) if found else default
        if not width or not height or width % multiple or height % multiple:
            raise ApiError(
                400,
                f"`size` is {width}x{height}, but this model takes multiples of {multiple}.",
                param="size",
            )
        if width * height > max_pixels:
            raise ApiError(
                400,
                f"`size` is {width}x{height}, but the server's --max-pixels is {max_pixels:,}.",
                param="size",
            )
        return self.model_dump(exclude={"size", "image"}) | {"width": width, "height": height}


class VideoRequest(ImageRequest):
    guidance_scale: Annotated[float, Field(ge=0, le=100)] = 5
    frames: Annotated[
        int, Field(ge=1, le=241, validation_alias=AliasChoices("frames", "num_frames"))
    ] = 81
    fps: Annotated[int, Field(ge=1, le=120)] = 16


class ImageToVideoRequest(VideoRequest):
    image: str
