"""The Python objects that a program may give where a recipe file has a string.

An object is never stored. A run's folder has its description, such as `<python: train_data>`.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from rollmesh.errors.secrets import list_strings

_DESCRIPTION = re.compile(r"<python: .+>")


@dataclasses.dataclass(frozen=True)
class PythonObject:
    name: str  # for messages and metrics

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, eq=False)
class InMemoryRows(PythonObject):
    """A `datasets.Dataset`, or any collection of dicts that can be iterated more than once."""

    rows: Iterable[Any] = dataclasses.field(repr=False)
    is_named: bool = False  # whether the user has chosen `name`

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemoryRows) and other.rows is self.rows

    def __hash__(self) -> int:
        return id(self.rows)


@dataclasses.dataclass(frozen=True)
class PythonFunction(PythonObject):
    """A reward, a tool, an environment's class or `data.map`, given as a callable."""

    function: Callable[..., Any] = dataclasses.field(repr=False)


def name_callable(function: object) -> str:
    """Returns a callable's `__name__`, or else that of a partial's function or an object's class.

    The name never depends on a repr, which may hold an address or a secret.
    """
    name = getattr(function, "__name__", None)
    if isinstance(name, str) and (word := re.sub(r"[^\w.-]+", "_", name.strip("<>"))):
        return word
    if isinstance(function, functools.partial):
        return name_callable(function.func)
    return type(function).__name__


def describe(value: str | PythonObject) -> str:
    """Returns the text that a stored recipe has for the value."""
    return f"<python: {value}>" if isinstance(value, PythonObject) else value


def find_descriptions(tree: object) -> Iterator[str]:
    """Yields the dotted keys of a stored recipe whose values were Python objects."""
    return (key for key, text in list_strings(tree) if _DESCRIPTION.fullmatch(text))


def _text_or(kind: type[PythonObject]) -> GetPydanticSchema:
    """Returns a pydantic schema that accepts a non-empty string or an instance of `kind`.

    A union of the two would report each mistake twice, once for each member.
    """

    def validate(value: object, validate_text: Callable[[object], str]) -> object:
        if kind is PythonFunction and callable(value):
            return PythonFunction(name_callable(value), value)
        return value if isinstance(value, kind) else validate_text(value)

    schema = core_schema.no_info_wrap_validator_function(
        validate,
        core_schema.str_schema(min_length=1),
        serialization=core_schema.plain_serializer_function_ser_schema(describe),
    )
    return GetPydanticSchema(lambda *_: schema)


DataSource = Annotated[str | InMemoryRows, _text_or(InMemoryRows)]
FunctionSource = Annotated[str | PythonFunction, _text_or(PythonFunction)]
