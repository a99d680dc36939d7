"""`rollmesh.train` and `rollmesh.evaluate`, which run a recipe file as the command line does."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from rollmesh.trainer.trainer import Trainer


def train(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Does what `rollmesh train RECIPE key=value ...` does, and returns what it prints."""
    return Trainer.from_recipe(recipe, overrides).train()


def evaluate(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Does what `rollmesh eval RECIPE key=value ...` does, and returns what it prints."""
    return Trainer.from_recipe(recipe, overrides).evaluate()
