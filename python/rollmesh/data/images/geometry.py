"""Finds how an image processor would cut up an image of some size, without any pixels."""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy

Size = tuple[int, int]  # a width and a height


class Grid(NamedTuple):
    """An image that is one run of tokens, each of which merges `merged` patches."""

    width: int
    height: int
    merged: int


class Geometry:
    """Calls the processor's own methods for resizing and cropping, on arrays that take no memory.

    That takes microseconds, where running the processor takes tens of milliseconds.
    """

    def __init__(self, image_processor: Any) -> None:
        from transformers.image_processing_backends import PilBackend

        def resize(_: Any, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
            return _make_blank((size.width, size.height))

        # The processor's `resize` chooses a size, and leaves the pixels to its base class.
        backend = type("BlankBackend", (PilBackend,), {"resize": resize})
        self._processor: Any = copy.copy(image_processor)
        self._processor.__class__ = type("Blank", (type(image_processor), backend), {})

    def find_shape(self, size: Size) -> Hashable | None:
        """Returns a value that two sizes share only if they get the same tokens.

        It is None if only running the processor can tell, or if the processor refuses the size.
        """
        processor, image = self._processor, _make_blank(size)
        try:
            if not processor.do_resize:
                return None
            if hasattr(processor, "merge_size"):
                side = processor.patch_size * processor.merge_size
                image = processor.resize(image, size=processor.size, resample=None, factor=side)
                return Grid(image.shape[2] // side, image.shape[1] // side, processor.merge_size**2)
            if hasattr(processor, "resize_for_vision_encoder"):
                if not processor.do_image_splitting:
                    return 0
                image = processor.resize(image, size=processor.size)
                tile = processor.max_image_size["longest_edge"]
                return tuple(processor.resize_for_vision_encoder(image, tile).shape)
            if hasattr(processor, "pan_and_scan") and processor.size.height:
                if not processor.do_pan_and_scan:
                    return 0
                crops = processor.pan_and_scan(
                    image,
                    processor.pan_and_scan_min_crop_size,
                    processor.pan_and_scan_max_num_crops,
                    processor.pan_and_scan_min_ratio_to_activate,
                )
                return len(crops)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass  # another release of transformers may have other methods
        return None


def _make_blank(size: Size) -> Any:
    return numpy.broadcast_to(numpy.uint8(0), (3, size[1], size[0]))
