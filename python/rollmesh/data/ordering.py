"""Decides which rows each batch of an epoch holds: shuffled, and mixed by weight.

An epoch's order depends only on the seed and the epoch's number, so a run can resume anywhere.
"""

import collections
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollmesh.errors import InputError


class WeightedSource(NamedTuple):
    name: str
    rows: Sequence[int]  # indices into the data set's rows
    share: float  # of an epoch's rows


def shuffle_rows(count: int, epoch: int, seed: int, conventions: str) -> list[int]:
    """Returns the indices of `count` rows in the order of that epoch."""
    if conventions == "rollmesh":
        return _shuffled(range(count), f"{seed}/{epoch}")
    import torch

    # transformers' Trainer samples so, through accelerate's `SeedableRandomSampler`.
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed + epoch)).tolist()


class Mixture:
    """Fills epochs of `length` rows from several sources, each with its share spread evenly.

    A source is read in whole passes, which carry on from one epoch into the next. No batch holds a
    row twice, because the engine tells a batch's groups apart by their rows' numbers.
    """

    def __init__(self, sources: Sequence[WeightedSource], length: int, batch_size: int) -> None:
        self._sources = sources
        self._quotas = _apportion([source.share for source in sources], length)
        times = (
            ((draw + 0.5) / quota, index)
            for index, quota in enumerate(self._quotas)
            for draw in range(quota)
        )
        self._schedule = [index for _, index in sorted(times)]  # the source of each row of an epoch
        self._most_in_batch: collections.Counter[int] = collections.Counter()
        for first in range(0, length, batch_size):
            self._most_in_batch |= collections.Counter(self._schedule[first : first + batch_size])
        for index, source in enumerate(sources):
            needed = self._most_in_batch[index]
            if not needed:
                raise InputError(
                    f"`data.weights` gives {source.name} none of an epoch's {length:,} rows. Raise "
                    "its weight, or remove it."
                )
            if needed > len(source.rows):
                raise InputError(
                    f"`data.weights` puts {needed:,} rows of {source.name} into one batch, but it "
                    f"has {len(source.rows):,}, and a batch cannot hold a row twice. Lower its "
                    "weight or `batch.rows`, or add rows."
                )

    def list_rows(self, epoch: int, seed: int | None) -> list[int]:
        """Returns the indices of an epoch's rows. Without a seed, each source keeps its order."""
        streams = [
            self._stream(index, epoch * quota, seed) for index, quota in enumerate(self._quotas)
        ]
        return [next(streams[index]) for index in self._schedule]

    def _stream(self, index: int, start: int, seed: int | None) -> Iterator[int]:
        first, skipped = divmod(start, len(self._sources[index].rows))
        passes = (self._order_pass(index, number, seed) for number in itertools.count(first))
        return itertools.islice(itertools.chain.from_iterable(passes), skipped, None)

    def _order_pass(self, index: int, number: int, seed: int | None) -> Sequence[int]:
        """Orders one pass over a source, so that its start shares no batch with its own repeat."""
        rows, gap = self._sources[index].rows, self._most_in_batch[index]
        if seed is None:
            return rows
        # The repair below must leave a pass's last `gap` rows in place, since the next pass relies
        # on them. A source too small for that repeats one order, which needs no repair.
        if len(rows) < 3 * gap:
            return _shuffled(rows, f"{seed}/{index}")
        order = _shuffled(rows, f"{seed}/{index}/{number}")
        recent = set(_shuffled(rows, f"{seed}/{index}/{number - 1}")[-gap:])
        return sorted(order[: 2 * gap], key=recent.__contains__) + order[2 * gap :]


def _shuffled(rows: Sequence[int], seed: str) -> list[int]:
    order = list(rows)
    random.Random(seed).shuffle(order)
    return order


def _apportion(shares: Sequence[float], total: int) -> list[int]:
    """Rounds shares of `total` to whole numbers with that sum, by largest remainder."""
    counts = [math.floor(share * total) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda at: counts[at] - shares[at] * total)
    for at in by_remainder[: total - sum(counts)]:
        counts[at] += 1
    return counts
