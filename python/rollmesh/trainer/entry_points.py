"""Starts a run from a recipe file, for the command line and for `rollmesh.train`."""

from collections.abc import Sequence
from os import PathLike


def train(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh train RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=True)


def evaluate(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh eval RECIPE key=value ...` does, and returns what it prints."""
    return _run(recipe, overrides, trains=False)


def _run(path: str | PathLike[str], overrides: Sequence[str], *, trains: bool) -> dict[str, object]:
    # These imports are lazy because every process that runs the user's code imports this module.
    from rollmesh.config.recipe_file import load_recipe
    from rollmesh.distributed.launch_env import find_seat
    from rollmesh.distributed.local_launcher import follow_quietly

    recipe = load_recipe(path, overrides)
    seat = find_seat(recipe)
    if seat and not seat.leads:
        follow_quietly(seat.ticket)
        return {}
    # The engine is imported only once the recipe has passed: torch takes seconds to load.
    from rollmesh.trainer.recovery import run_with_restarts

    return run_with_restarts(recipe, seat, trains=trains)
