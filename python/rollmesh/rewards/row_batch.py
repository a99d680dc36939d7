"""Gathers the rows that one call of a reward function scores."""

from collections.abc import Sequence

from rollmesh.rewards.arguments import RolloutGroup
from rollmesh.user_code.pool import PoolTask
from rollmesh.user_code.protocol import Failure, Score


class RowBatch:
    """Rows whose groups arrive in any order, and are scored in the rows' own order."""

    def __init__(self, rows: Sequence[int]) -> None:
        """`rows` has the rows' numbers, which must differ."""
        self._rows = rows
        self._groups: dict[int, RolloutGroup] = {}
        # These two are keyed by the reward's index in the recipe.
        self.tasks: dict[int, list[PoolTask]] = {}
        self._outcomes: dict[int, dict[int, Sequence[Score | Failure]]] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._groups) == len(self._rows)

    @property
    def groups(self) -> list[RolloutGroup]:
        return [self._groups[row] for row in self._rows]

    def add(self, group: RolloutGroup) -> None:
        self._groups[group.row.number] = group

    def has_outcomes(self, reward: int) -> bool:
        return reward in self._outcomes

    def set_outcomes(self, reward: int, outcomes: Sequence[Score | Failure]) -> None:
        """`outcomes` has an entry for each sample of each group, in order."""
        remaining = iter(outcomes)
        self._outcomes[reward] = {
            group.row.number: [next(remaining) for _ in group.completions] for group in self.groups
        }

    def outcomes(self, reward: int, group: RolloutGroup) -> Sequence[Score | Failure]:
        return self._outcomes[reward][group.row.number]


def divide_rows(rows: Sequence[int], size: int) -> dict[int, RowBatch]:
    """Divides rows into consecutive batches of up to `size`, and returns each row's batch."""
    batches: dict[int, RowBatch] = {}
    for first in range(0, len(rows), size):
        numbers = rows[first : first + size]
        batches |= dict.fromkeys(numbers, RowBatch(numbers))
    return batches
