"""Runs a job's frozen vision tower on its workers, and says how much memory that takes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import transformers

from rollmesh._engine import core
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import ImageLayout
from rollmesh.data.rows import RowDataset
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.distributed.image_encoder import without_language_model
from rollmesh.errors import InputError
from rollmesh.models.pretrained import Pretrained

# The features of a run's first images stay in host memory, up to this size on all workers together.
# A small data set then goes through the tower once, however many epochs there are.
_KEPT_BYTES = 2**28
# At its peak, a layer of a tower holds about this many tensors of each of its two widths.
_HIDDEN_COPIES, _INTERMEDIATE_COPIES = 8, 2


class TowerMemory(NamedTuple):
    """The bytes that images take on one worker, besides those of their tokens."""

    device: int = 0  # the tower's weights, and its activations for the largest image
    host: int = 0  # the features that wait to be used

    def on_device(self, device: str) -> int:
        return self.device + (self.host if device == "cpu" else 0)


def limit_images(tokenizer: Tokenizer, warn: Callable[[str], None]) -> ImageLayout | None:
    """Has a job that has no data set, such as a server, scale its images down to the size that it
    sets memory aside for, and returns the layout of that size.

    Returns None for a model that sees no images. One whose processor fails still takes text.
    """
    pixels = tokenizer.image_settings.reserved_pixels
    try:
        return None if tokenizer.image_refusal else tokenizer.images.limit(pixels)
    except InputError as error:
        tokenizer.image_refusal = str(error)
        warn(f"images will be refused, because {error}")
        return None


def size_tower(
    pretrained: Pretrained, largest: ImageLayout, held_tokens: float, *, bfloat16: bool
) -> TowerMemory:
    """`held_tokens` is the number of image tokens whose features one worker holds at a time."""
    config = without_language_model(pretrained.config)
    with torch.device("meta"):
        shell = transformers.AutoModelForImageTextToText.from_config(
            config, trust_remote_code=False
        )
    weights = shell.num_parameters()
    tower = config.vision_config
    per_patch = _HIDDEN_COPIES * tower.hidden_size + _INTERMEDIATE_COPIES * tower.intermediate_size
    return TowerMemory(
        (weights + largest.patches * per_patch) * _value_bytes(bfloat16),
        int(held_tokens * _feature_bytes(pretrained, bfloat16)),
    )


def _feature_bytes(pretrained: Pretrained, bfloat16: bool) -> int:
    """Returns the size of one image token's features."""
    spec = pretrained.model.images
    assert spec
    hidden: int = pretrained.text_config.hidden_size
    return (1 + spec.extra_layers) * hidden * _value_bytes(bfloat16)


def _value_bytes(bfloat16: bool) -> int:
    return 2 if bfloat16 else 4


class VisionTower:
    """A job's vision tower, which gives the images of groups their features.

    Reserve its memory before the job is planned, and load it afterwards. A tower without reserved
    memory is never loaded, and passes groups through unchanged.
    """

    def __init__(self, pretrained: Pretrained, device: str, dtype: str) -> None:
        self._pretrained, self._device, self._dtype = pretrained, device, dtype
        self._bfloat16 = dtype == "bfloat16"
        self.reserved_bytes = 0  # what the plan leaves free on each worker
        self._encoder: core.ImageEncoder | None = None

    @property
    def is_loaded(self) -> bool:
        return self._encoder is not None

    @property
    def runs(self) -> int:
        """The number of images that have gone through the tower."""
        return self._encoder.runs if self._encoder else 0

    def reserve(self, largest: ImageLayout, held_tokens: float) -> None:
        """Sets `reserved_bytes`. See `size_tower`."""
        memory = size_tower(self._pretrained, largest, held_tokens, bfloat16=self._bfloat16)
        self.reserved_bytes = memory.on_device(self._device)

    def reserve_for(self, splits: Iterable[RowDataset[Any]], batch_rows: int) -> None:
        """Calls `reserve` if the data has images, for batches of `batch_rows`."""
        sets = [data for data in splits if data.largest_image]
        if not sets:
            return
        layouts = [data.largest_image for data in sets if data.largest_image]
        in_batch = batch_rows * max(data.image_tokens / len(data.rows) for data in sets)
        total = sum(data.image_tokens for data in sets)
        kept = _KEPT_BYTES // _feature_bytes(self._pretrained, self._bfloat16)
        # One batch's features are computed while the previous batch's are still in use.
        self.reserve(max(layouts, key=lambda each: each.patches), min(total, kept + 2 * in_batch))

    def load(self, pool: core.WorkerPool, plan: core.Plan, tokenizer: Tokenizer) -> None:
        """Loads the tower on the workers of the first call that reads a batch."""
        if self.reserved_bytes and not self._encoder:
            calls = plan.calls
            first = next(calls[name] for name in ("generate", "train", "score") if name in calls)
            self._tokens = tokenizer.images
            description = self._tokens.describe_tower(self._dtype)
            self._encoder = core.ImageEncoder(pool, first.mesh.ranks, description, _KEPT_BYTES)

    def encode(self, groups: list[core.Group], images: Iterable[Image]) -> list[core.Group]:
        """Returns the groups with their features. `images` must hold the groups' images."""
        return self._encoder.encode(groups, self._pack(groups, images)) if self._encoder else groups

    def make_batch(
        self, step: int, groups: list[core.Group], images: Iterable[Image]
    ) -> core.Batch:
        """Returns a batch whose images the engine encodes when the batch's turn comes."""
        if not self._encoder:
            return core.Batch(step, groups)
        return self._encoder.make_batch(step, groups, self._pack(groups, images))

    def _pack(self, groups: list[core.Group], images: Iterable[Image]) -> dict[Any, str]:
        used = {span.key for group in groups for span in group.prompt.images}
        return self._tokens.pack(image for image in images if image.key in used)
