"""Stores a run's settings, and finds those that have changed when it resumes."""

import json
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

from rollmesh.config.fields import OnResume, find_markers
from rollmesh.config.paths import PATH_KEYS
from rollmesh.config.recipe import Recipe
from rollmesh.errors import secrets

_FREE_ON_RESUME = find_markers(Recipe, OnResume)


def to_store(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe as JSON values without secrets. `Recipe.model_validate` reads them
    back."""
    return dict(secrets.redact(recipe.model_dump(mode="json")))


def asks_for_same_plan(earlier: Recipe, recipe: Recipe) -> bool:
    keys = (key for key, marker in _FREE_ON_RESUME.items() if marker is OnResume.REPLANS)
    return all(read(earlier) == read(recipe) for read in map(operator.attrgetter, keys))


def list_changes(earlier: Recipe, recipe: Recipe, resolved: Mapping[str, object]) -> list[str]:
    """Returns a clause for each setting that has changed although it must not. `resolved` has the
    values that the run chose for settings such as `dtype: auto`, which the recipe may now state."""
    before, now = (dict(_list_leaves(to_store(each), "", "")) for each in (earlier, recipe))
    changes = []
    for label in before | now:
        key = (now.get(label) or before[label])[0]
        old, new = (side[label][1] if label in side else None for side in (before, now))
        is_same = (
            json.dumps(old) == json.dumps(new)
            or secrets.PLACEHOLDER in (old, new)
            or (key in resolved and resolved[key] == new)
            or (key.startswith(("eval.", "data.eval")) and not earlier.data.eval)
            or (key == "loss.kl_estimator" and not recipe.loss.kl)
            # An input may have moved together with the run's folder.
            or (key in PATH_KEYS and _from_output(old, earlier) == _from_output(new, recipe))
        )
        if not is_same:
            changes.append(f"`{label}` was {_show(old)} and is now {_show(new)}")
    # A forgotten override would delete the best checkpoint, and replace its weights in model/.
    for name in ("best", "best_is"):
        if (old := getattr(earlier.eval, name)) and not getattr(recipe.eval, name):
            changes.append(f"`eval.{name}` was {_show(old)} and is now unset")
    return changes


def _list_leaves(value: Any, key: str, label: str) -> Iterator[tuple[str, tuple[str, object]]]:
    """Yields (label, (key, value)) for each setting that must not change. A label is the dotted key
    with list indices, such as `reward[1].weight`."""
    if key in _FREE_ON_RESUME:
        return
    if isinstance(value, dict):
        dot = "." if key else ""
        for name, inner in value.items():
            yield from _list_leaves(inner, f"{key}{dot}{name}", f"{label}{dot}{name}")
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            yield from _list_leaves(inner, key, f"{label}[{index}]" if index else label)
    else:
        yield label, (key, value)


def _from_output(value: object, recipe: Recipe) -> object:
    if isinstance(value, list):
        return [_from_output(each, recipe) for each in value]
    is_path = isinstance(value, str) and os.path.isabs(value)
    return os.path.relpath(str(value), recipe.output) if is_path else value


def _show(value: object) -> str:
    return "unset" if value is None else json.dumps(value)
