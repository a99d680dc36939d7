"""Passes rows through `data.map`, the user's function that adds columns or drops rows."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollmesh.config.objects import FunctionSource, PythonFunction
from rollmesh.data.columns import NumberedRows, RowValues
from rollmesh.data.sources.memory_rows import copy_row
from rollmesh.data.sources.reader import DataFile
from rollmesh.errors import InputError
from rollmesh.user_code.loading import users_traceback
from rollmesh.user_code.local_imports import LocalImports


class RowMap:
    """Runs the function in this process, since it is called only while the data loads."""

    def __init__(self, function: FunctionSource | None) -> None:
        self.dropped = 0
        self._import_path = [*sys.path, os.getcwd()]
        self._imports = LocalImports()
        self._function = None if function is None else self._load(function)

    def close(self) -> None:
        with self._running_user_code():
            self._imports.close()

    def apply(self, source: DataFile) -> NumberedRows:
        """Yields the file's rows as the function leaves them."""
        for position, stored in source.rows:
            try:
                values = stored if self._function is None else self._call(self._function, stored)
            except InputError as error:
                raise InputError(f"{source.place(position)}: `data.map` {error}") from None
            if values is None:
                self.dropped += 1
            else:
                yield position, values

    def _load(self, function: FunctionSource) -> Callable[..., Any]:
        if isinstance(function, PythonFunction):
            return function.function
        try:
            with self._running_user_code():
                return self._imports.load("data.map", function)
        except BaseException:
            self.close()
            raise

    def _call(self, function: Callable[..., Any], row: RowValues) -> RowValues | None:
        try:
            with self._running_user_code():
                columns = function(row)
        except (Exception, SystemExit) as error:
            raise InputError(f"fails on this row:\n{users_traceback(error)}") from None
        if columns is None:
            return None
        if not isinstance(columns, Mapping):
            raise InputError(
                f"returns a {type(columns).__name__}. Have it return a dict of columns, such as "
                '{"text": ...}, or None to drop the row.'
            )
        try:
            return copy_row({**row, **columns})
        except InputError as error:
            raise InputError(f"returns a row that {error}") from None

    @contextlib.contextmanager
    def _running_user_code(self) -> Iterator[None]:
        """Keeps the user's folder out of other code's imports, and prints out of the results."""
        own_path, sys.path = sys.path, self._import_path
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            sys.path = own_path
