"""Prepares a callable that a program has given, so that a pool's processes can run it.

The pickle goes only to this process's own children, over a socket pair. It is never stored.
"""

import contextlib
import functools
import inspect
import io
import json
import marshal
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rollmesh.config.objects import PythonFunction
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError, first_line, secrets
from rollmesh.system import files
from rollmesh.user_code.protocol import FunctionKind, PickledFunction

# Larger or deeper containers are left out of a fingerprint and of the search for secrets.
_MAX_ITEMS = 100
_MAX_DEPTH = 3


def pickle_function(kind: FunctionKind, given: PythonFunction) -> PickledFunction:
    try:
        return PickledFunction(given.name, _dump(given.function))
    except Exception as error:  # an object's own `__reduce__` may raise anything
        culprits = [
            name for name, value in _list_variables(given.function) if _is_unpicklable(value)
        ]
        culprit = f"`{culprits[0]}`" if culprits else "that object"
        remedies = "move the function to a file and give it as file.py:function"
        if kind == "agent":
            remedies = f"or {remedies}"
        else:
            remedies += ", or set `reward_processes` to 0 to run it in this process"
        raise InputError(
            f"{kind} {given} cannot be sent to the process that runs it, because it uses {culprit}"
            f", which cannot be pickled ({first_line(error)}). Create {culprit} inside the "
            f"function, {remedies}."
        ) from None


def fingerprint(given: PythonFunction) -> str:
    """Returns a checksum of the callable's bytecode and of its variables' JSON-like values.

    The variables are its closure, defaults, globals, attributes and a partial's arguments. Only
    strings, numbers, compiled patterns and small containers of those count, and secrets do not. The
    same program gives the same checksum in every process.
    """
    parts = [given.function, *(value for _, value in _list_variables(given.function))]
    code = [_describe_code(each.__code__) for each in parts if inspect.isfunction(each)]
    values = secrets.redact(_list_plain_values(given))
    return files.Hash(json.dumps([code, values]).encode()).hexdigest()


def list_callables(recipe: Recipe) -> list[PythonFunction]:
    functions = [each for kind in recipe.functions.values() for each in kind]
    if agent := recipe.agent:
        functions += filter(None, (agent.function, agent.openenv))
    return [each for each in functions if isinstance(each, PythonFunction)]


def find_secrets(recipe: Recipe) -> secrets.KnownSecrets:
    """Returns the secrets in the recipe's settings, and in the variables of its callables."""
    row_map = [recipe.data.map] if isinstance(recipe.data.map, PythonFunction) else []
    values = map(_list_plain_values, list_callables(recipe) + row_map)
    return secrets.KnownSecrets([recipe.model_dump(mode="json"), *values])


def _dump(value: object) -> bytes:
    """Pickles a value with cloudpickle, which refers to modules other than `__main__` by name.

    If a new process could not import the value's module, such as one loaded from a path, that
    module is pickled by value instead.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):  # cloudpickle drops the file name that tracebacks show
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    name = getattr(_unwrap_partial(value), "__module__", None) or ""
    module = sys.modules.get(name)
    finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
    is_findable = any(finder.find_spec(name.partition(".")[0], None) for finder in finders)
    with contextlib.ExitStack() as stack:
        if module and not is_findable and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()


def _list_plain_values(given: PythonFunction) -> list[dict[str, Any]]:
    """Returns the callable's variables as JSON values, each under `args` for `secrets` to scan."""
    variables = _list_variables(given.function)
    return [{"args": {name: _keep_plain(value)}} for name, value in variables]


def _keep_plain(value: object, depth: int = 0) -> object:
    """Returns the value as JSON, with None in place of other objects and large containers."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, re.Pattern):
        return [str(value.pattern), value.flags]
    if isinstance(value, set | frozenset) and len(value) <= _MAX_ITEMS:
        return sorted((_keep_plain(inner, depth + 1) for inner in value), key=repr)
    if not isinstance(value, dict | list | tuple) or len(value) > _MAX_ITEMS or depth == _MAX_DEPTH:
        return None
    if not isinstance(value, dict):
        return [_keep_plain(inner, depth + 1) for inner in value]
    named = {str(key): inner for key, inner in value.items() if isinstance(key, str | int)}
    return {key: _keep_plain(named[key], depth + 1) for key in sorted(named)}


def _list_variables(function: object) -> Iterator[tuple[str, Any]]:
    """Yields the name and the value of each variable that the callable uses.

    It includes the variables of helpers in the callable's own module, but not those of libraries.
    """
    module = getattr(inspect.unwrap(_unwrap_partial(function)), "__module__", None)
    pending, seen = [function], {id(function): function}
    while pending:
        for name, value in _list_own_variables(pending.pop(), module):
            yield name, value
            if callable(value) and id(value) not in seen:
                seen[id(value)] = value
                pending.append(value)


def _unwrap_partial(function: Any) -> Any:
    return _unwrap_partial(function.func) if isinstance(function, functools.partial) else function


def _list_own_variables(owner: Any, module: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, functools.partial):
        yield "func", owner.func
        yield from ((f"args[{index}]", value) for index, value in enumerate(owner.args))
        yield from owner.keywords.items()
    elif inspect.ismethod(owner):
        yield owner.__name__, owner.__func__
        yield from _list_own_variables(owner.__self__, module)
    elif getattr(owner, "__module__", None) != module:
        return
    elif inspect.isfunction(owner):
        code = owner.__code__
        for name, cell in zip(code.co_freevars, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
        names = code.co_varnames[: code.co_argcount]
        yield from zip(reversed(names), reversed(owner.__defaults__ or ()), strict=False)
        yield from (owner.__kwdefaults__ or {}).items()
        used = sorted(_list_names(code) & owner.__globals__.keys())
        yield from ((name, owner.__globals__[name]) for name in used)
    else:  # a class or an instance
        for holder in [owner] if inspect.isclass(owner) else [owner, type(owner)]:
            for name, value in getattr(holder, "__dict__", {}).items():
                if inspect.isfunction(value) or not name.startswith(("__", "_abc_")):
                    yield name, value


def _list_names(code: CodeType) -> set[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_list_names, nested))


def _describe_code(code: CodeType) -> object:
    """Describes bytecode without file names or line numbers, which vary between notebook runs."""

    def describe(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _describe_code(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return [code.co_code.hex(), code.co_names, list(map(describe, code.co_consts))]


def _is_unpicklable(value: object) -> bool:
    """Whether pickling `value` fails.

    A function or a class gives False, so that the error names the variable at fault inside it.
    """
    if inspect.isroutine(value) or isinstance(value, functools.partial | type):
        return False
    try:
        _dump(value)
    except Exception:
        return True
    return False
