"""Divides a data set into the parts that are evaluated apart: by source, and by `data_source`."""

import array
import collections
import itertools
from collections.abc import Iterable

from rollmesh.data.columns import RowValues, look_up
from rollmesh.data.sources.reader import DataFile, Origin

COLUMN = "data_source"
# A column with more values than this identifies rows, and not kinds of rows.
MAX_VALUES = 64


class Parts:
    def __init__(self) -> None:
        self._by_value: dict[str, array.array[int]] = {}

    @property
    def has_too_many_values(self) -> bool:
        return len(self._by_value) > MAX_VALUES

    def note(self, number: int, values: RowValues) -> None:
        """Records the `data_source` of a row as it is read."""
        value = None if self.has_too_many_values else look_up(values, COLUMN)
        if isinstance(value, str | int) and value != "":
            self._by_value.setdefault(str(value), array.array("i")).append(number)

    def divide(self, kept: Iterable[tuple[int, DataFile]]) -> dict[str, list[int]]:
        """Returns the row numbers of each part, given the number and file of each kept row."""
        by_origin = collections.defaultdict(list)
        for number, source in kept:
            by_origin[source.origin].append(number)
        found: list[tuple[str, list[int]]] = []
        if len(by_origin) > 1 or any(origin.is_named for origin in by_origin):
            found += zip(_name_origins(list(by_origin)), by_origin.values(), strict=True)
        numbers = set(itertools.chain.from_iterable(by_origin.values()))
        by_value = [
            (value, rows)
            for value, read in self._by_value.items()
            if (rows := [number for number in read if number in numbers])
        ]
        if len(by_value) > 1 and not self.has_too_many_values:
            found += [part for part in by_value if part not in found]
        parts: dict[str, list[int]] = {}
        for name, rows in found:
            names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
            parts[next(each for each in names if each not in parts)] = rows
        return parts


def _name_origins(origins: list[Origin]) -> list[str]:
    """Adds the folder to a name that files in different folders share, as in `*/test.jsonl`."""
    folders = collections.defaultdict(set)
    for origin in origins:
        folders[origin.name].add(origin.folder)
    return [
        f"{each.folder}/{each.name}" if each.folder and len(folders[each.name]) > 1 else each.name
        for each in origins
    ]
