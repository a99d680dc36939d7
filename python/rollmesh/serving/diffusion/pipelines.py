"""The pipelines that are built in."""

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

# diffusers imports on first use, which takes seconds. Here, all workers gain from one import.
for _name in _OPENERS:
    getattr(diffusers, _name)


def open_pipeline(name: str, max_pixels: str) -> Pipeline:
    repository = DiffusersRepository(name)
    kind = str(repository.index.get("_class_name"))
    if kind not in _OPENERS:
        raise repository.refuse(f"{kind}, unlike {', '.join(_OPENERS)},")
    return _OPENERS[kind](repository, int(max_pixels))
