"""Reads rows from Parquet and Arrow files, and restores the values that were written."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from pyarrow import types

from rollmesh.data.columns import MAX_DEPTH, JsonObject, NumberedRows
from rollmesh.data.sources.json_rows import parse_json
from rollmesh.errors import InputError, first_line

_BATCH_ROWS = 128
_BUFFER_BYTES = 2**20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")

Restore = Callable[[Any], Any]


def open_table(path: Path, is_parquet: bool) -> tuple[bool, NumberedRows]:
    """Opens a Parquet or Arrow file, and returns its `DataFile.fills_nulls` flag and its rows."""
    with _explaining_errors(path, is_parquet):
        schema, batches = _open_parquet(path) if is_parquet else _open_arrow(path)
    fills_nulls, rows = open_batches(schema, batches, str(path), unit="record", first=1)

    def read() -> NumberedRows:
        with _explaining_errors(path, is_parquet):
            yield from rows

    return fills_nulls, read()


def open_batches(
    schema: Any, batches: Iterator[Any], source: str, *, unit: str, first: int
) -> tuple[bool, NumberedRows]:
    """Returns the `DataFile.fills_nulls` flag and the rows of Arrow record batches.

    Rows are numbered from `first`. Errors locate a row as "`source`, `unit` number".
    """
    if repeated := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
        raise InputError(f"{source}: two columns are called `{repeated[0]}`. Rename one.")
    fields = [field for field in schema if not _PANDAS_INDEX.fullmatch(field.name)]
    kinds = [kind for field in fields for kind in _list_types(field, source)]
    rows = _read_rows(fields, batches, f"{source}, {unit}", first)
    return any(map(types.is_struct, kinds)), rows


def count_rows(path: Path, is_parquet: bool) -> int:
    with _explaining_errors(path, is_parquet):
        if is_parquet:
            return int(pyarrow.parquet.read_metadata(path).num_rows)
        return sum(batch.num_rows for batch in _open_arrow(path)[1])


@contextlib.contextmanager
def _explaining_errors(path: Path, is_parquet: bool) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is not {'Parquet' if is_parquet else 'Arrow'} that can be read "
            f"({first_line(error)[:200]}). Write it again, with no column nested over "
            f"{MAX_DEPTH} levels."
        ) from None


def _open_parquet(path: Path) -> tuple[Any, Iterator[Any]]:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    return file.schema_arrow, file.iter_batches(_BATCH_ROWS, use_threads=False)


def _open_arrow(path: Path) -> tuple[Any, Iterator[Any]]:
    """Opens either IPC format: the stream that `datasets` writes, or the Feather file format."""
    file = pyarrow.memory_map(str(path))
    if file.read_at(6, 0) != b"ARROW1":
        stream = pyarrow.ipc.open_stream(file)
        return stream.schema, stream
    reader = pyarrow.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _list_types(column: Any, source: str) -> Iterator[Any]:
    """Yields the column's type and all types nested in it. Raises beyond MAX_DEPTH levels."""
    level = [column.type]
    for _ in range(MAX_DEPTH):
        yield from level
        level = [inner for kind in level for inner in _list_inner_types(kind)]
    if level:
        raise InputError(
            f"{source}: `{column.name}` is nested too deeply: the limit is {MAX_DEPTH} levels. "
            "Flatten it."
        )


def _list_inner_types(kind: Any) -> list[Any]:
    if types.is_map(kind):
        return [kind.key_type, kind.item_type]
    return [kind.field(index).type for index in range(kind.num_fields)]


def _read_rows(fields: list[Any], batches: Iterator[Any], place: str, number: int) -> NumberedRows:
    names = [field.name for field in fields]
    restore = _make_restorer(pyarrow.struct(fields))
    for batch in batches:
        batch.validate(full=True)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for values in batch.slice(start, _BATCH_ROWS).select(names).to_pylist():
                try:
                    row = restore(values) if restore else values
                except InputError as error:
                    raise InputError(f"{place} {number} {error}") from None
                yield number, row
                number += 1


def _make_restorer(kind: Any) -> Restore | None:
    """Returns a function that undoes Arrow's changes to a value of this type, or None.

    Arrow returns a map as a list of pairs, and the `Json` feature of `datasets` as text.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _decode_json
    if types.is_map(kind) and not kind.key_type.num_fields:
        item = _make_restorer(kind.item_type)
        return lambda pairs: {key: _apply(item, value) for key, value in pairs}
    if types.is_struct(kind):
        keys = {field.name: inner for field in kind if (inner := _make_restorer(field.type))}
        if keys:
            return lambda old: old | {key: _apply(keys[key], old[key]) for key in keys}
    elif _is_list(kind) and (element := _make_restorer(kind.value_type)):
        return lambda values: [_apply(element, value) for value in values]
    return None


def _is_list(kind: Any) -> bool:
    return kind.num_fields == 1 and not types.is_map(kind) and not types.is_union(kind)


def _apply(restore: Restore | None, value: Any) -> Any:
    return restore(value) if restore and value is not None else value


def _decode_json(content: str) -> Any:
    try:
        return _mark_verbatim(parse_json(content))
    except json.JSONDecodeError:
        return content  # `datasets` also keeps invalid JSON as a string


def _mark_verbatim(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_mark_verbatim, value))
    return JsonObject(value) if isinstance(value, dict) else value
