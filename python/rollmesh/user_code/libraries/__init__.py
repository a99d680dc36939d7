"""Runs what users have written for other libraries. Each library is an optional extra."""

import importlib.util

from rollmesh.errors import InputError


def require_library(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise InputError(
            f"`{name}` in the recipe needs Rollmesh's `{name}` extra. Run `pip install "
            f"'.[{name}]'` in the checkout, or `pip install {name}`."
        )
