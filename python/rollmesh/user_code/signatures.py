"""Finds the keyword arguments that a user's function takes."""

import inspect
from collections.abc import Callable
from typing import Any

from rollmesh.user_code.instances import list_reset_parameters
from rollmesh.user_code.protocol import FunctionKind, Signature


def read_signature(kind: FunctionKind, name: str, function: Callable[..., Any]) -> Signature:
    parameters = (
        list_reset_parameters(name, function)
        if kind == "environment"
        else list(inspect.signature(function).parameters.values())
    )
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    return Signature(
        names=[each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        takes_any=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )
