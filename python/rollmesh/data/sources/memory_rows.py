"""Reads the rows that a program holds in memory, as the same values that a file would give."""

import datetime
import decimal
import uuid
from collections.abc import Mapping
from typing import Any

import PIL.Image

from rollmesh.config.objects import InMemoryRows
from rollmesh.data.columns import MAX_DEPTH, JsonObject, NumberedRows, RowValues
from rollmesh.errors import InputError

# These are the scalar types that a Parquet file can hold and JSON cannot.
_OTHER_SCALARS = (decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)
_PLAIN_TYPES = frozenset((type(None), str, bool, int, float, bytes))
_BATCH_ROWS = 1024


def open_in_memory(source: InMemoryRows) -> tuple[bool, NumberedRows]:
    """Returns the `DataFile.fills_nulls` flag and the rows of an in-memory collection.

    The rows are copies, and their numbers are their indices.
    """
    rows: Any = source.rows
    if not _is_arrow_backed(rows):
        return hasattr(rows, "features"), _copy_rows(source)
    from rollmesh.data.sources.arrow_rows import open_batches

    tables = rows.with_format("arrow").iter(_BATCH_ROWS)
    batches = (batch for table in tables for batch in table.to_batches())
    return open_batches(rows.data.schema, batches, source.name, unit="index", first=0)


def _is_arrow_backed(rows: Any) -> bool:
    """Whether `rows` is a `datasets.Dataset` whose rows no transform changes as they are read."""
    if isinstance(rows, list):
        return False  # importing `datasets` takes a second
    import datasets

    return isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom"


def _copy_rows(source: InMemoryRows) -> NumberedRows:
    for index, row in enumerate(source.rows):
        try:
            yield index, copy_row(row)
        except InputError as error:
            raise InputError(f"{source.name}, index {index} {error}") from None


def copy_row(row: object) -> RowValues:
    """Copies a row into the types that a file gives. An error's message lacks its subject."""
    if not isinstance(row, Mapping) or not all(isinstance(column, str) for column in row):
        raise InputError('is not a dict of named columns. Write each row like {"prompt": "..."}.')
    return {str.__str__(column): _copy_value(value, column, 1) for column, value in row.items()}


def _copy_value(value: Any, column: str, depth: int) -> Any:
    """Copies a value into built-in types, so its hash is stable and any process can unpickle it.

    `depth` counts the containers around the value.
    """
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, PIL.Image.Image):
        return value  # the data set replaces it
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return _copy_value(listed, column, depth)  # a NumPy array or a torch tensor
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, _OTHER_SCALARS):
        return value
    if not isinstance(value, Mapping | list | tuple):
        raise InputError(
            f"has a value of type {type(value).__name__} in `{column}`, which a data file could "
            "not hold. Convert it to text, numbers, lists or dicts, or remove the column."
        )
    if depth >= MAX_DEPTH:
        raise InputError(f"is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")
    if not isinstance(value, Mapping):
        if _PLAIN_TYPES.issuperset(map(type, value)):  # token ids, which are too many to visit
            return list(value)
        return [_copy_value(inner, column, depth + 1) for inner in value]
    if not any(all(isinstance(key, kind) for key in value) for kind in (str, int)):
        raise InputError(
            f"has a dict in `{column}` whose keys are neither all strings nor all integers. "
            "Convert them to strings."
        )
    copied = {
        _copy_value(key, column, depth): _copy_value(inner, column, depth + 1)
        for key, inner in value.items()
    }
    return JsonObject(copied) if isinstance(value, JsonObject) else copied
