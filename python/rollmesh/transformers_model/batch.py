"""The input of one forward pass, as the engine hands it over."""

import dataclasses
from typing import NamedTuple

import torch

NO_STATE = -1


class Segment(NamedTuple):
    """One sequence's part of a batch. It mirrors `kernels::Segment`."""

    first_row: int
    size: int
    keys: list[tuple[int, int]]  # the first slot and the size of each run of the sequence's slots
    # The state slots that the segment starts from and ends in.
    source: int = NO_STATE
    target: int = NO_STATE

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.size)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Pieces of sequences, laid end to end. Each tensor has one value for each token."""

    ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    segments: list[Segment]

    def narrow(self, first: int, end: int) -> "Batch":
        """Returns the segments in rows `first` to `end`, as a batch of their own."""
        segments = [
            each._replace(first_row=each.first_row - first)
            for each in self.segments
            if first <= each.first_row < end
        ]
        rows = slice(first, end)
        return Batch(self.ids[rows], self.positions[rows], self.slots[rows], segments)
