"""Takes from a stream, which may be endless, the rows that a run of `max_steps` needs."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from rollmesh.data import packing
from rollmesh.data.row_formats import CONVERSATION_COLUMNS

_TOKEN_COLUMNS = (*CONVERSATION_COLUMNS, "text", "prompt", "completion", "input_ids")
# Text has about 4 characters to a token, so with this many the rows are sure to be enough.
_MOST_CHARACTERS_PER_TOKEN = 16


def take_rows(stream: Iterable[Any], count: int, data: Mapping[str, Any]) -> Iterable[Any]:
    """Returns the first `count` rows, or enough for that many packs. `data` is the recipe's."""
    if not data.get("pack"):
        return _FirstRows(stream, count)
    columns = {*_TOKEN_COLUMNS, data["columns"]["messages"]}
    return _FirstPacks(stream, count, data["max_tokens"], columns)


@dataclasses.dataclass(frozen=True)
class _FirstRows:
    stream: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.stream, self.count)


@dataclasses.dataclass(frozen=True)
class _FirstPacks:
    stream: Iterable[Any]
    count: int
    pack_tokens: int
    columns: Collection[str]

    def __iter__(self) -> Iterator[Any]:
        """Yields whole windows, because a part of one would be packed differently."""
        rows, missing = iter(self.stream), self.count * self.pack_tokens
        while missing > 0 and (window := list(itertools.islice(rows, packing.WINDOW))):
            missing -= sum(map(self._count_least_tokens, window))
            yield from window

    def _count_least_tokens(self, row: Mapping[str, Any]) -> int:
        characters = sum(len(str(row[name])) for name in row if name in self.columns)
        return min(1 + characters // _MOST_CHARACTERS_PER_TOKEN, self.pack_tokens)
