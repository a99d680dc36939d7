"""Packs examples into rows of a limited number of tokens, by best-fit decreasing."""

import bisect
from collections.abc import Iterator, Sequence

# Examples are packed in windows of this many. TRL uses the same number, so the packs are the same.
WINDOW = 1000


def pack(lengths: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Yields the indices of each pack's examples. One longer than `limit` is a pack by itself."""
    for first in range(0, len(lengths), WINDOW):
        window = range(first, min(first + WINDOW, len(lengths)))
        packs: list[list[int]] = []
        # Each pack's free tokens, when it was last added to, and its examples, in sorted order.
        # Of the tightest packs that fit, the one that has waited longest comes first.
        spaces: list[tuple[int, int, list[int]]] = []
        for time, index in enumerate(sorted(window, key=lambda at: -lengths[at])):
            tightest = bisect.bisect_left(spaces, lengths[index], key=lambda space: space[0])
            if tightest < len(spaces):
                free, _, members = spaces.pop(tightest)
            else:
                free, members = limit, []
                packs.append(members)
            members.append(index)
            bisect.insort(spaces, (free - lengths[index], time, members))
        yield from packs
