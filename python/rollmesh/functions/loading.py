"""Imports a function that a recipe names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh.errors import InputError, suggest
from rollmesh.rewards import builtin

_PACKAGE = f"{Path(__file__).parents[1]}/"


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(_PACKAGE) and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()


def _import_file(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called math.py or reward.py displaces no module.
    name = f"rollmesh_user_{path.stem}"
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it that it imports
    spec.loader.exec_module(module)
    return module


def _spell_out_reward(name: str) -> str:
    if name == "math_verify" and not importlib.util.find_spec(name):
        raise InputError("reward math_verify needs a package. Run `pip install math-verify`.")
    if name in builtin.NAMES:
        return f"{builtin.__name__}:{name}"
    return f"{name}:compute_score" if name.endswith(".py") else name


def load_function(kind: str, name: str) -> Callable[..., Any]:
    key = "tools" if kind == "tool" else kind
    if kind == "reward":
        name = _spell_out_reward(name)
    source, _, function = name.rpartition(":")
    if not source or not function:
        others = (
            f", {{model: name}} or one of {', '.join(builtin.NAMES)}" if kind == "reward" else ""
        )
        raise InputError(f"`{key}` is {name}. Write file.py:function, module:function{others}.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"`{key}` names {source}, but there is no such file. Correct the path.")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{kind} {name} cannot be imported:\n{users_traceback(error)}") from None
    functions: dict[str, Callable[..., Any]] = dict(inspect.getmembers(module, callable))
    if function not in functions:
        raise InputError(
            f"`{key}`: {source} has no function `{function}`. {suggest(function, functions)}"
        )
    return functions[function]
