"""Runs what users have written for other libraries. Each library is an optional extra."""

import importlib.util

from rollmesh.errors import InputError


def require_library(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise InputError(f"`{name}` in the recipe needs a package. Run `pip install {name}`.")
