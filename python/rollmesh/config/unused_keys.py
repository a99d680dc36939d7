"""Finds the keys that a recipe sets, but its algorithm does not read."""

from collections.abc import Mapping
from typing import Any

from rollmesh.config.fields import UsedBy, find_markers
from rollmesh.config.recipe import Recipe


def find_unused_keys(recipe: Recipe) -> list[str]:
    """Returns the dotted keys that are set but unused. A wholly unused section is listed once."""
    changed = recipe.model_dump(exclude_defaults=True)
    unused = [
        key
        for key, used_by in find_markers(Recipe, UsedBy).items()
        if recipe.algorithm not in used_by.algorithms and _has(changed, key)
    ]
    return [key for key in unused if key.rpartition(".")[0] not in unused]


def _has(tree: Mapping[str, Any], key: str) -> bool:
    name, _, rest = key.partition(".")
    return name in tree and (not rest or _has(tree[name], rest))
