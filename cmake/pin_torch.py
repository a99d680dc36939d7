"""Tells scikit-build-core to pin torch: the extension works only with the one it was built with."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    release = version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={release}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}
