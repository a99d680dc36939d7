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
    from rollmesh.distributed.launch_env import find_launch_env
    from rollmesh.distributed.local_launcher import join_as_worker_quietly

    recipe = load_recipe(path, overrides)
    launch_env = find_launch_env(recipe)
    if launch_env and not launch_env.is_rank_zero:
        join_as_worker_quietly(launch_env.credentials)
        return {}
    # The engine is imported only once the recipe has passed: torch takes seconds to load.
    from rollmesh.trainer.recovery import run_with_restarts

    return run_with_restarts(recipe, launch_env, trains=trains)
