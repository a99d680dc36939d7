"""Post-training and serving of Hugging Face models. The names in `__all__` are the public ones."""

import importlib
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from rollmesh.errors import InputError, WorkerError
from rollmesh.stages import Pipeline, Request, Stage

if TYPE_CHECKING:
    from rollmesh.policy import Policy
    from rollmesh.sample import Sample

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
        return getattr(importlib.import_module(f"rollmesh.{name.lower()}"), name)
    raise AttributeError(f"module 'rollmesh' has no attribute {name!r}")


def train(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh train RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=True)


def evaluate(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh eval RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=False)


def _run(path: str | PathLike[str], overrides: Sequence[str], *, trains: bool) -> dict[str, object]:
    # The engine is imported only once the recipe has passed: torch takes seconds to load.
    from rollmesh.recipe_file import load_recipe
    from rollmesh.workers.processes import follow_quietly
    from rollmesh.workers.seats import find_seat

    recipe = load_recipe(path, overrides)
    seat = find_seat(recipe)
    if seat and not seat.leads:
        follow_quietly(seat.ticket)
        return {}
    from rollmesh.recovery import run_with_restarts

    return run_with_restarts(recipe, seat, trains=trains)
