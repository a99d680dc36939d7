"""Loads and calls the user's reward function, which has TRL's form."""

import asyncio
import copy
import decimal
import importlib
import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh.data import Dataset, Row
from rollmesh.errors import InputError, suggest

_GIVEN = ("prompts", "completions", "completion_ids")


class Reward:
    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _load(name)
        self._parameters = inspect.signature(self._function).parameters
        self._runner = asyncio.Runner()  # one loop for the run: clients and semaphores bind to it

    def check_columns(self, dataset: Dataset) -> None:
        offered = [*_GIVEN, *dataset.columns]
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not is_variadic and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f"reward {self.name} takes `{name}`, but with {dataset.path} it can take "
                    f"{', '.join(offered)}. Rename the parameter, or add the column."
                )

    def score(
        self, dataset: Dataset, row: Row, texts: Sequence[str], ids: Sequence[list[int]]
    ) -> list[float | None]:
        """The rewards of one row's samples."""

        def repeated(value: object) -> list[object]:
            return [copy.deepcopy(value) for _ in texts]

        is_chat = not isinstance(row.prompt, str)
        arguments: dict[str, object] = {
            name: repeated(row.values.get(name)) for name in dataset.columns
        }
        arguments.update(
            prompts=repeated(row.prompt),
            completions=[
                [{"role": "assistant", "content": text}] if is_chat else text for text in texts
            ],
            completion_ids=list(ids),
        )
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {
                name: value for name, value in arguments.items() if name in self._parameters
            }

        place = f"reward {self.name}, on row {row.index} of {dataset.path},"
        try:
            result = self._function(**arguments)
            if inspect.iscoroutine(result):
                result = self._runner.run(result)
            is_sequence = isinstance(result, Iterable) and not isinstance(
                result, str | bytes | dict
            )
            values = list(result) if is_sequence else None
        except (Exception, SystemExit) as error:
            form = "lists of messages" if is_chat else "strings"
            given = f"It was given completions as {form}, like the row's prompt."
            hint = f"\n{given}" if isinstance(error, TypeError | AttributeError) else ""
            raise InputError(f"{place} raised:\n{_users_traceback(error)}{hint}") from None
        if values is None or len(values) != len(texts) or not all(map(_is_reward, values)):
            raise InputError(
                f"{place} returned {repr(result)[:200]}. Return a list with a number or None for "
                f"each of the {len(texts)} completions."
            )
        return [None if value is None else float(_scalar(value)) for value in values]


def _scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value


def _is_reward(value: Any) -> bool:
    return value is None or isinstance(_scalar(value), numbers.Real | decimal.Decimal)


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
    spec = importlib.util.spec_from_file_location(f"rollmesh_reward_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it that it imports
    spec.loader.exec_module(module)
    return module


def _load(name: str) -> Callable[..., Any]:
    source, _, function = name.rpartition(":")
    if not source or not function:
        raise InputError(f"`reward` is {name}. Write it as file.py:function or module:function.")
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
