"""Tells the steps in which the reward was down, so that no checkpoint holds them.

The scorer waits out most outages before any update is made. This covers those that it cannot tell
from faults of single rows, such as an environment's, until they have lasted a whole step.
"""

from collections.abc import Mapping

from rollmesh._engine import core


class RewardOutage:
    def __init__(self, rows_per_step: int) -> None:
        self._least_rows = max(2, rows_per_step)
        self._has_whole_step = self._has_had_reward = False
        self.failed_rows = 0  # in a row, up to the last one trained on
        self.first_step = 0  # of those rows

    @property
    def is_on(self) -> bool:
        return self._has_whole_step and self.failed_rows >= self._least_rows

    def review(self, record: core.Record, metrics: Mapping[str, float]) -> None:
        scored = [any(each.reward is not None for each in group.samples) for group in record.groups]
        self._has_had_reward |= any(scored)
        if self._has_had_reward and not metrics.get("failed_rewards"):
            scored = []  # a reward that has given numbers may choose to give None
        trailing = scored[::-1].index(True) if any(scored) else len(scored)
        is_whole = bool(scored) and not any(scored)
        if not is_whole or not self.failed_rows:
            self.failed_rows, self.first_step = 0, record.step
        self.failed_rows += trailing
        self._has_whole_step = is_whole
