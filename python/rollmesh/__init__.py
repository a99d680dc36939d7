"""Post-training of Hugging Face language models. The names in `__all__` are the public ones."""

from collections.abc import Sequence
from os import PathLike

from rollmesh.errors import InputError

__all__ = ["InputError", "__version__", "evaluate", "train"]
__version__ = "0.1.0"

# Each function imports the engine only once the recipe has passed: torch takes seconds to load.


def train(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh train RECIPE key=value ...` does, and returns what it prints."""
    from rollmesh.recipe_file import load_recipe

    settings = load_recipe(recipe, overrides)
    from rollmesh.training import run_training

    return run_training(settings)


def evaluate(recipe: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[str, object]:
    """Does what `rollmesh eval RECIPE key=value ...` does, and returns what it prints."""
    from rollmesh.recipe_file import load_recipe

    settings = load_recipe(recipe, overrides)
    from rollmesh.evaluation import run_evaluation

    return run_evaluation(settings)
