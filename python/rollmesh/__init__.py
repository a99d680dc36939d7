"""Post-training and serving of Hugging Face models. The names in `__all__` are the public ones."""

import importlib
from typing import TYPE_CHECKING

from rollmesh.errors import InputError, WorkerError
from rollmesh.stages.pipeline import Pipeline, Request, Stage
from rollmesh.system.version import __version__
from rollmesh.trainer.entry_points import evaluate, train

if TYPE_CHECKING:
    from rollmesh.trainer.policy import Policy
    from rollmesh.trainer.sample import Sample

__all__ = [
    "InputError",
    "Pipeline",
    "Policy",
    "Request",
    "Sample",
    "Stage",
    "WorkerError",
    "__version__",
    "evaluate",
    "train",
]


def __getattr__(name: str) -> object:
    """These two load torch, which takes seconds."""
    if name in ("Policy", "Sample"):
        return getattr(importlib.import_module(f"rollmesh.trainer.{name.lower()}"), name)
    raise AttributeError(f"module 'rollmesh' has no attribute {name!r}")
