"""Opens the tokenizer of a model that may be an adapter."""

import datetime
from collections.abc import Callable

from rollmesh.config.recipe import Settings
from rollmesh.data.images.tokens import find_processor_options, find_refusal
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import Pretrained


def open_tokenizer(
    pretrained: Pretrained,
    settings: Settings,
    now: datetime.datetime | None = None,
    open_files: Callable[[str], ModelFiles] = ModelFiles,
) -> Tokenizer:
    """An adapter's image processor keeps the settings that `images.processor` does not replace."""
    if pretrained.adapter and not find_refusal(pretrained):
        own = find_processor_options(pretrained, pretrained.adapter.files)
        images = settings.images.model_copy(update={"processor": own | settings.images.processor})
        settings = settings.model_copy(update={"images": images})
    return Tokenizer(pretrained, settings, now, open_files)
