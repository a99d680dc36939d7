"""The process that imports and calls reward functions. It imports nothing heavy of ours."""

import asyncio
import contextlib
import decimal
import importlib
import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh import linux
from rollmesh.errors import InputError, suggest
from rollmesh.rewards import builtin
from rollmesh.rewards.messages import Failure, Request, Score, Signature


def serve(connection: Connection) -> None:
    """Answers its set-up with a Signature per function, and then each Request with Scores."""
    parent, sys.path[:], names = connection.recv()
    # A function that never returns would not notice that the run has died.
    linux.die_with_parent(parent)
    try:
        functions = [_load(name) for name in names]
    except InputError as error:
        connection.send(Failure(str(error)))
        return
    connection.send([_describe(function) for function in functions])
    with asyncio.Runner() as runner:  # one loop for all calls: clients and semaphores bind to it
        while True:
            request: Request = connection.recv()
            connection.send(_call(functions[request.function], request, runner))


def _describe(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    return Signature(
        names=[each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        takes_any=any(each.kind == each.VAR_KEYWORD for each in parameters),
    )


def _call(
    function: Callable[..., Any], request: Request, runner: asyncio.Runner
) -> list[Score] | Failure:
    try:
        result = function(**request.arguments)
        if inspect.iscoroutine(result):
            result = runner.run(result)
        if request.samples is None:
            return [_read_score(result)]
        is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
        if not is_list or len(values := list(result)) != request.samples:
            raise InputError(
                f"returned {repr(result)[:200]}. Return a list with a number or None for each of "
                f"the {request.samples} completions."
            )
        return [_read_score(value) for value in values]
    except InputError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:
        return Failure(f"raised:\n{_users_traceback(error)}")


def _read_number(value: Any) -> float | None:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | decimal.Decimal) else None


def _read_score(result: object) -> Score:
    entries = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = entries.pop("score" if "score" in entries else "reward", "")
    number = _read_number(value)
    if number is None and value is not None:
        raise InputError(
            f"gave {repr(result)[:200]} for a sample. Give a number, None, or a dict with `score`."
        )
    extras = {str(key): _read_number(entry) for key, entry in entries.items()}
    return Score(
        number if number is not None and math.isfinite(number) else None,
        {key: extra for key, extra in extras.items() if extra is not None and math.isfinite(extra)},
    )


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()


def _import_file(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called math.py or reward.py displaces no module.
    name = f"rollmesh_reward_{path.stem}"
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it that it imports
    spec.loader.exec_module(module)
    return module


def _load(name: str) -> Callable[..., Any]:
    if name == "math_verify" and not importlib.util.find_spec(name):
        raise InputError("reward math_verify needs a package. Run `pip install math-verify`.")
    if name in builtin.NAMES:
        name = f"{builtin.__name__}:{name}"
    if name.endswith(".py"):
        name += ":compute_score"
    source, _, function = name.rpartition(":")
    if not source or not function:
        raise InputError(
            f"`reward` is {name}. Write file.py:function, module:function or one of "
            f"{', '.join(builtin.NAMES)}."
        )
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"`reward` names {source}, but there is no such file. Correct the path.")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"reward {name} cannot be imported:\n{_users_traceback(error)}") from None
    functions: dict[str, Callable[..., Any]] = dict(inspect.getmembers(module, callable))
    if function not in functions:
        raise InputError(
            f"`reward`: {source} has no function `{function}`. {suggest(function, functions)}"
        )
    return functions[function]


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
