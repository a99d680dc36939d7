"""Lays out the placeholder tokens of images, as the model's processor does."""

import functools
import itertools
import json
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from rollmesh._engine import core
from rollmesh.data.images.geometry import Geometry, Grid, Size
from rollmesh.data.images.reader import Image
from rollmesh.distributed.image_encoder import TowerSource, pack_image
from rollmesh.distributed.image_processor import Processor
from rollmesh.errors import InputError, first_line
from rollmesh.models.model_files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, ModelFiles
from rollmesh.models.pretrained import Pretrained

# These settings spare the processor most of its work, and do not change the tokens.
_LAYOUT_ONLY = {
    "do_normalize": False,
    "do_rescale": False,
    "resample": PIL.Image.Resampling.NEAREST,
}
# A processor may give a wide image more crops than a square one of the same area.
_ASPECT_RATIOS = (1, 4)
_SHRINK_FACTOR = 0.98


class ImageLayout(NamedTuple):
    """What an image of some size becomes."""

    text: str  # the text that replaces the chat template's placeholder
    runs: tuple[int, ...]  # the length of each run of image tokens in that text
    grid_width: int  # the width of the grid that the tokens form, or 0
    patches: int  # the number of the vision tower's own tokens


class ImageSpan(NamedTuple):
    """The fields of the engine's `ImageSpan`. `tokens` has a first position and a length."""

    tokens: tuple[int, int]
    key: int
    first_feature: int
    grid_width: int
    extra_layers: int
    is_bidirectional: bool


def find_refusal(pretrained: Pretrained) -> str | None:
    """Says why a model cannot be given images, with a remedy, or returns None if it can."""
    model = f"model {pretrained.name}"
    if not getattr(pretrained.config, "vision_config", None):
        return f"{model} reads only text. Remove the image, or use a vision model."
    if not pretrained.sees_images:
        return (
            f"{model} is computed as a text model, and would not see it. Remove the image, or use "
            "a vision model that Rollmesh computes natively."
        )
    if not any(map(pretrained.files.has, (PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG))):
        return f"{model} has no image processor. Save one beside it with `save_pretrained`."
    return None


def write_processor_options(folder: Path, options: dict[str, Any]) -> None:
    """Adds the recipe's `images.processor` to the processor's files in a saved model."""
    for name in (PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG) if options else ():
        if (path := folder / name).is_file():
            stored = json.loads(path.read_bytes())
            own = stored.get("image_processor", {}) if name == PROCESSOR_CONFIG else stored
            own.update(options)
            path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def find_processor_options(pretrained: Pretrained, adapter: ModelFiles) -> dict[str, Any]:
    """Returns the settings in which an adapter's image processor differs from its base model's.

    An adapter that has no image processor uses the base model's.
    """
    with adapter.prefixing_errors():
        nested = (adapter.read_json(PROCESSOR_CONFIG) or {}).get("image_processor")
        stored = nested or adapter.read_json(IMAGE_PROCESSOR_CONFIG)
        return Processor(pretrained.files.folder(), {}).find_changes(stored) if stored else {}


class ImageTokens:
    """Turns images into placeholder tokens, without reading their pixels."""

    def __init__(self, pretrained: Pretrained, options: dict[str, Any]) -> None:
        assert pretrained.model.images
        self._pretrained, self._options, self._spec = pretrained, options, pretrained.model.images
        self._processor = Processor(pretrained.files.folder(), options)
        self.token_id: int = pretrained.config.image_token_id
        self._token: str = self._processor.tokenizer.decode([self.token_id])
        self._geometry = Geometry(self._processor.image_processor)
        self._layouts: dict[Hashable, ImageLayout] = {}  # by `Geometry.find_shape`
        self._is_grid_confirmed = False
        self._lay_out_unscaled = functools.lru_cache(maxsize=4096)(self._find_layout)
        self._max_pixels = self._max_patches = 0  # see `limit`

    def limit(self, pixels: int) -> ImageLayout:
        """Returns a layout with the most patches that an image of this many pixels has. From then
        on, an image that would have more is scaled down until it fits."""
        sizes = (
            (math.isqrt(pixels * ratio), max(1, math.isqrt(pixels // ratio)))
            for ratio in _ASPECT_RATIOS
        )
        largest = max(map(self._lay_out_unscaled, sizes), key=lambda each: each.patches)
        if largest.grid_width:  # a grid of another aspect ratio may lose less to rounding
            whole = pixels // self._processor.image_processor.patch_size**2
            largest = largest._replace(patches=max(largest.patches, whole))
        self._max_pixels, self._max_patches = pixels, largest.patches
        return largest

    def lay_out(self, size: Size) -> ImageLayout:
        return self._lay_out_unscaled(self._fit(size))

    def describe_tower(self, dtype: str) -> str:
        """Returns the description from which a worker loads the model's vision tower."""
        files = self._pretrained.files
        with files.prefixing_errors():
            weights = list(map(str, files.weight_files()))
        return TowerSource(files.folder(), weights, files.name, files.commit, dtype).to_text()

    def expand(self, text: str, images: Sequence[Image]) -> str:
        """Replaces each placeholder in a rendered chat with its image's tokens, as text.

        Expanding the ids instead would miss tokens that merge with the text around the image.
        """
        placeholder = self._processor.placeholder
        first, *rest = text.split(placeholder)
        if len(rest) < len(images):
            raise InputError(
                f"the chat template shows {len(rest)} of the {len(images)} images. Put them in the "
                "user's messages, or name another template in `chat_template`."
            )
        if len(rest) > len(images) or self._token in "".join([first, *rest]):
            stray = placeholder if len(rest) > len(images) else self._token
            raise InputError(f"its text has {stray}, which stands for an image. Remove that.")
        pieces = zip(images, rest, strict=True)
        return first + "".join(self.lay_out(image.size).text + after for image, after in pieces)

    def find_spans(self, ids: Sequence[int], images: Iterable[Image]) -> list[ImageSpan]:
        """Finds the images in the ids of an expanded text, which may have been truncated."""
        spans: list[ImageSpan] = []
        end, spec = 0, self._spec
        for image in images:
            layout, first_feature = self.lay_out(image.size), 0
            for size in layout.runs:
                try:
                    start = ids.index(self.token_id, end)
                except ValueError:
                    return spans
                end = start + size
                if ids[start:end].count(self.token_id) != size:
                    raise InputError("it is cut inside an image. Raise `data.max_tokens`.")
                spans.append(
                    ImageSpan(
                        (start, size),
                        image.key,
                        first_feature,
                        layout.grid_width,
                        spec.extra_layers,
                        spec.is_bidirectional,
                    )
                )
                first_feature += size
        return spans

    def pack(self, images: Iterable[Image]) -> dict[int, str]:
        """Reads the images' files, and returns them by key, as a worker's encoder takes them."""
        return {
            image.key: pack_image(
                image.read(),
                self._fit(image.size),
                self._options,
                sum(self.lay_out(image.size).runs),
            )
            for image in dict.fromkeys(images)
        }

    def abbreviate(self, text: str) -> str:
        """Writes each run of image tokens in a decoded text as one token and a count."""
        return re.sub(
            f"(?:{re.escape(self._token)}){{2,}}",
            lambda run: f"{self._token}\u00d7{len(run[0]) // len(self._token)}",
            text,
        )

    def _fit(self, size: Size) -> Size:
        """Returns the size to which an image is scaled before the processor gets it."""
        fitted, scale = size, min(_SHRINK_FACTOR, math.sqrt(self._max_pixels / math.prod(size)))
        while self._max_patches and self._lay_out_unscaled(fitted).patches > self._max_patches:
            if min(size) * scale < 1:
                raise InputError(
                    f"an image of {size[0]} x {size[1]} pixels needs more memory at any scale "
                    f"than is reserved for {self._max_pixels:,} pixels. Crop it, or reserve more."
                )
            fitted = (round(size[0] * scale), round(size[1] * scale))
            scale *= _SHRINK_FACTOR
        return fitted

    def _find_layout(self, size: Size) -> ImageLayout:
        """Runs the processor once for each shape. Grids, of which there are thousands, need only
        one run, which confirms that a grid is nothing but its tokens."""
        shape = self._geometry.find_shape(size)
        if shape is None:
            return self._run_processor(size)
        if isinstance(shape, Grid):
            tokens = shape.width * shape.height
            layout = ImageLayout(
                self._token * tokens, (tokens,), shape.width, tokens * shape.merged
            )
            if self._is_grid_confirmed:
                return layout
            found = self._run_processor(size)
            self._is_grid_confirmed = found == layout
            return found
        if shape not in self._layouts:
            self._layouts[shape] = self._run_processor(size)
        return self._layouts[shape]

    def _run_processor(self, size: Size) -> ImageLayout:
        try:
            inputs = self._processor(PIL.Image.new("RGB", size), **_LAYOUT_ONLY)
        except Exception as error:  # transformers raises many kinds
            raise InputError(
                f"the model's processor refuses an image of {size[0]} x {size[1]} pixels "
                f"({first_line(error)}). Resize it, or check `images.processor`."
            ) from None
        ids, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"]
        runs = tuple(len(list(run)) for id_, run in itertools.groupby(ids) if id_ == self.token_id)
        if not runs:
            raise InputError(
                f"the model's processor never writes its `image_token_id`, {self.token_id}. Use "
                "the model's own tokenizer."
            )
        tower = self._pretrained.config.vision_config
        grid = inputs.get("image_grid_thw")
        return ImageLayout(
            self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
            runs,
            0 if grid is None else int(grid[0, 2]) // tower.spatial_merge_size,
            pixels.numel() // (3 * tower.patch_size**2) if grid is None else len(pixels),
        )


def to_engine(spans: Iterable[ImageSpan]) -> list[core.ImageSpan]:
    return list(itertools.starmap(core.ImageSpan, spans))
