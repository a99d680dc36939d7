"""Stores sequences so that those which begin alike share their beginning.

Each of an agent's requests repeats its whole conversation. Keeping a copy for each would take
memory that grows with the square of the turns.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Piece = TypeVar("Piece")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Prefix(Generic[Piece]):
    """A sequence of at least one piece. It never changes, so any thread may read it."""

    earlier: "Prefix[Piece] | None" = dataclasses.field(repr=False)
    last: Piece

    def list_pieces(self) -> list[Piece]:
        pieces, node = [self.last], self
        while node.earlier:
            node = node.earlier
            pieces.append(node.last)
        return pieces[::-1]


class PrefixTree(Generic[Piece]):
    def __init__(self, key: Callable[[Piece], Hashable] = lambda piece: piece) -> None:
        """Equal pieces must have the same `key`. Others may too, but are then shared less often."""
        self._key = key
        self._nodes: dict[tuple[Prefix[Piece] | None, Hashable], Prefix[Piece]] = {}

    def add(self, pieces: Iterable[Piece]) -> Prefix[Piece]:
        """`pieces` must not be empty."""
        node = None
        for piece in pieces:
            place = node, self._key(piece)
            known = self._nodes.get(place)
            if not known or known.last != piece:
                known = self._nodes[place] = Prefix(node, piece)
            node = known
        assert node
        return node
