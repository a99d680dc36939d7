"""Finds the steps during which the reward was down, so that no checkpoint includes them.

`RewardFunction` waits out most outages before any update is made. Others, such as an environment's,
look at first like failures of single rows. They count as an outage once every row of a step has
failed.
"""

from collections.abc import Mapping

from rollmesh._engine import core


class RewardOutage:
    def __init__(self, rows_per_step: int) -> None:
        self._least_rows = max(2, rows_per_step)
        self._has_whole_step = self._has_had_reward = False
        self.failed_rows = 0  # how many of the most recent rows in succession got no reward
        self.first_step = 0  # the step of the first of those rows

    @property
    def is_on(self) -> bool:
        return self._has_whole_step and self.failed_rows >= self._least_rows

    def review(self, record: core.StepRecord, metrics: Mapping[str, float]) -> None:
        scored = [any(each.reward is not None for each in group.samples) for group in record.groups]
        self._has_had_reward |= any(scored)
        if self._has_had_reward and not metrics.get("failed_rewards"):
            scored = []  # a reward that has given numbers before may return None on purpose
        trailing = scored[::-1].index(True) if any(scored) else len(scored)
        is_whole = bool(scored) and not any(scored)
        if not is_whole or not self.failed_rows:
            self.failed_rows, self.first_step = 0, record.step
        self.failed_rows += trailing
        self._has_whole_step = is_whole
