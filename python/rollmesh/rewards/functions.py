"""Calls a reward function, and finds out whether a failure is due to the sample or an outage."""

import math
import time
from collections.abc import Callable, Sequence

from rollmesh.config.functions import RewardConfig
from rollmesh.config.recipe import Recipe
from rollmesh.data.prompts import PromptDataset
from rollmesh.errors import RewardError
from rollmesh.rewards.arguments import RolloutGroup, check_arguments, make_requests
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.protocol import Failure, Signature

_FIRST_PAUSE_SECONDS = 0.1
_OUTAGE_SECONDS = 30


class RewardFunction:
    """A reward function whose failed calls are checked with a probe.

    The probe repeats the latest call that worked. If the probe works, the samples caused the
    failure. Otherwise the function is down, and is probed until it is back. The failed calls are
    then repeated, so that the outage changes no result.

    A function in the calling process is never probed, since its state would see a call twice.
    """

    def __init__(
        self,
        reward: RewardConfig,
        recipe: Recipe,
        pool: Pool,
        index: int,
        signature: Signature,
        warn: Callable[[str], None],
    ) -> None:
        self._reward = reward
        self._recipe = recipe
        self._pool = pool
        self._index = index
        self._signature = signature
        self._warn = warn
        self._latest_success: PoolTask | None = None
        self._probe: PoolTask | None = None
        self._next_probe = -math.inf
        self._down_since: float | None = None
        self._back_since = -math.inf

    def check(self, data: PromptDataset) -> None:
        check_arguments(self._reward, self._signature, data, self._recipe)

    def submit(self, groups: Sequence[RolloutGroup]) -> list[PoolTask]:
        requests = make_requests(self._index, self._reward, self._signature, groups)
        return [self._pool.submit(PoolTask(request, self._reward.timeout)) for request in requests]

    def settle(self, tasks: list[PoolTask]) -> bool:
        """Returns whether the tasks of one `submit` have their final results. A task that failed in
        an outage is replaced in the list by a new one."""
        if any(task.result is None for task in tasks):
            return False
        if not self._recipe.reward_processes:
            return True
        failed = {at for at, task in enumerate(tasks) if isinstance(task.result, Failure)}
        worked = (task for at, task in enumerate(tasks) if at not in failed)
        self._latest_success = next(worked, self._latest_success)
        if not failed or not self._latest_success:
            return True
        if not self._list_failed_in_outage(tasks) and not self._is_up(self._latest_success):
            return False
        to_repeat = self._list_failed_in_outage(tasks)
        for at in to_repeat:
            tasks[at] = self._repeat(tasks[at])
        return not to_repeat

    def _list_failed_in_outage(self, tasks: list[PoolTask]) -> list[int]:
        return [
            at
            for at, task in enumerate(tasks)
            if isinstance(task.result, Failure) and task.submitted < self._back_since
        ]

    def _is_up(self, success: PoolTask) -> bool:
        """Advances the probing without blocking. Returns True if a probe has just worked."""
        now = time.monotonic()
        if not self._probe and now >= self._next_probe:
            self._probe = self._repeat(success)
        if not self._probe or self._probe.result is None:
            return False
        result, self._probe = self._probe.result, None
        if not isinstance(result, Failure):
            if self._down_since is not None:
                self._down_since, self._back_since = None, now
            return True
        cause = f"On samples that it scored before, it now {result.text}"
        if self._down_since is None:
            self._down_since = now
            self._warn(
                f"reward {self._reward.name} is down, and has {_OUTAGE_SECONDS:g} s to come back. "
                f"{cause}"
            )
        waited = now - self._down_since
        if waited >= _OUTAGE_SECONDS:
            raise RewardError(f"reward {self._reward.name} is still down. {cause}")
        self._next_probe = now + min(max(waited, _FIRST_PAUSE_SECONDS), _OUTAGE_SECONDS - waited)
        return False

    def _repeat(self, task: PoolTask) -> PoolTask:
        return self._pool.submit(PoolTask(task.request, task.timeout))
