"""Chooses the built-in pipeline for a diffusers model from its `model_index.json`."""

import diffusers

from rollmesh.serving.diffusion.repository import DiffusersRepository
from rollmesh.serving.diffusion.stable_diffusion import open_stable_diffusion
from rollmesh.serving.diffusion.wan import open_wan
from rollmesh.stages.pipeline import Pipeline

_OPENERS = {
    "StableDiffusionPipeline": open_stable_diffusion,
    "WanPipeline": open_wan,
    "WanImageToVideoPipeline": open_wan,
}

# diffusers imports a pipeline class on first use, which takes seconds. This module is imported
# before the workers are forked, so importing the classes here saves each worker that time.
for _name in _OPENERS:
    getattr(diffusers, _name)


def open_pipeline(name: str, max_pixels: str) -> Pipeline:
    repository = DiffusersRepository(name)
    kind = str(repository.index.get("_class_name"))
    if kind not in _OPENERS:
        raise repository.unsupported(f"{kind}, unlike {', '.join(_OPENERS)},")
    return _OPENERS[kind](repository, int(max_pixels))
