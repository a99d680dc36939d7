"""Post-training and serving of Hugging Face models. The names in `__all__` are the public ones."""

import importlib
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from rollmesh.errors import InputError, WorkerError
from rollmesh.stages.pipeline import Pipeline, Request, Stage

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
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """These two load torch, which takes seconds."""
    if name in ("Policy", "Sample"):
        return getattr(importlib.import_module(f"rollmesh.trainer.{name.lower()}"), name)
    raise AttributeError(f"module 'rollmesh' has no attribute {name!r}")


def train(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh train RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=True)


def evaluate(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh eval RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=False)


def _run(path: str | PathLike[str], overrides: Sequence[str], *, trains: bool) -> dict[str, object]:
    # The engine is imported only once the recipe has passed: torch takes seconds to load.
    from rollmesh.config.recipe_file import load_recipe
    from rollmesh.distributed.launch_env import find_seat
    from rollmesh.distributed.local_launcher import follow_quietly

    recipe = load_recipe(path, overrides)
    seat = find_seat(recipe)
    if seat and not seat.leads:
        follow_quietly(seat.ticket)
        return {}
    from rollmesh.trainer.recovery import run_with_restarts

    return run_with_restarts(recipe, seat, trains=trains)
