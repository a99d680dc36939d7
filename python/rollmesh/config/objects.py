"""The Python objects that a program may give where a recipe file has a string.

An object is never stored. A run's folder has its description, such as `<python: train_data>`.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemoryRows) and other.rows is self.rows

    def __hash__(self) -> int:
        return id(self.rows)


def describe(value: str | PythonObject) -> str:
    """Returns the text that a stored recipe has for the value."""
    return f"<python: {value}>" if isinstance(value, PythonObject) else value


def is_description(value: object) -> bool:
    return isinstance(value, str) and bool(_DESCRIPTION.fullmatch(value))


def _text_or(kind: type[PythonObject]) -> GetPydanticSchema:
    """Validates as a string does, but lets a `kind` through. A union would report each mistake
    once for each of its members."""

    def validate(value: object, validate_text: Callable[[object], str]) -> object:
        return value if isinstance(value, kind) else validate_text(value)

    schema = core_schema.no_info_wrap_validator_function(
        validate,
        core_schema.str_schema(min_length=1),
        serialization=core_schema.plain_serializer_function_ser_schema(describe),
    )
    return GetPydanticSchema(lambda *_: schema)


DataSource = Annotated[str | InMemoryRows, _text_or(InMemoryRows)]
