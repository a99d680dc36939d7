"""The `images` section: the limits on images, and how they become tokens."""

from typing import Annotated

from pydantic import Field, JsonValue

from rollmesh.config.fields import Count, OnResume, Section

MAX_PIXELS = 2**27  # Pillow refuses to open an image that is much larger


class ImagesConfig(Section):
    processor: dict[str, JsonValue] = {}
    """Gives settings for the model's image processor in transformers, such as
    `do_image_splitting` or `size`. They are saved with the model."""
    max_mib: Annotated[float, Field(gt=0, le=1024), OnResume.FREE] = 32
    """Sets the size of the largest image file that is accepted, in MiB."""
    max_pixels: Annotated[int, Field(ge=1, le=MAX_PIXELS), OnResume.FREE] = 2**26
    """Sets the most pixels that an image may have before the processor resizes it."""
    max_count: Annotated[Count, OnResume.FREE] = 32
    """Sets the most images that one row or prompt may have."""
    reserved_pixels: Annotated[int, Field(ge=1, le=MAX_PIXELS), OnResume.FREE] = 2**20
    """A `Policy` leaves memory for an image of this many pixels, and scales down one that would
    need more. A recipe's run leaves memory for its largest image instead."""
