"""Summarises held-out rows: their loss, or their mean reward and pass@k with intervals."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rollmesh._engine import core

T = TypeVar("T")
_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def summarise_parts(
    by_row: Mapping[int, T],
    parts: Mapping[str, Sequence[int]],
    summary: Callable[[list[T]], dict[str, Any]],
) -> dict[str, Any]:
    """Returns the `summary` of all rows, and of each part under keys such as `gsm8k/reward`."""
    result = summary(list(by_row.values()))
    for part, numbers in parts.items():
        if rows := [by_row[number] for number in numbers if number in by_row]:
            result |= {f"{part}/{key}": value for key, value in summary(rows).items()}
    return result


def summarise_losses(groups: Iterable[core.GroupLoss]) -> dict[str, float]:
    """Returns the loss of the groups together, and the means of the loss's own metrics."""
    listed = list(groups)
    count = max(1, sum(each.metric_count for each in listed))
    return {
        "loss": math.fsum(each.loss for each in listed) / sum(each.denominator for each in listed)
    } | {
        name: math.fsum(each.metrics[name] * each.metric_count for each in listed) / count
        for name in listed[0].metrics
    }


def summarise(rewards: Sequence[Sequence[float | None]], pass_reward: float) -> dict[str, Any]:
    """Returns the mean reward and pass@k, each with a 95% confidence interval.

    `rewards` has a list for each row. The intervals treat each row as one observation, since its
    samples are not independent.
    """
    samples = len(rewards[0])
    scored = [[reward for reward in row if reward is not None] for row in rewards]
    means = [statistics.fmean(row) for row in scored if row]
    mean = statistics.fmean(means) if means else math.nan
    is_binary = all(reward in (0, 1) for row in scored for reward in row)
    result: dict[str, Any] = {
        "reward": mean,
        "reward_interval": _wilson_interval(means) if is_binary else _mean_interval(means),
        "rows": len(rewards),
        "samples": len(rewards) * samples,
        "unscored_samples": len(rewards) * samples - sum(map(len, scored)),
    }
    passes = [sum(reward >= pass_reward for reward in row) for row in scored]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        # pass@k is the chance that k of a row's samples, chosen at random, include one that passes.
        chances = [1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passes]
        result[f"pass@{k}"] = statistics.fmean(chances)
        result[f"pass@{k}_interval"] = _wilson_interval(chances)
    return result


def _mean_interval(values: Sequence[float]) -> list[float] | None:
    if len(values) < 2:
        return None
    half_width = _Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half_width, statistics.fmean(values) + half_width]


def _wilson_interval(shares: Sequence[float]) -> list[float] | None:
    """Returns the Wilson score interval of the mean, which stays valid at a mean of 0 or 1.

    The interval is conservative if some of `shares` are fractions, and not just 0 or 1.
    """
    if not shares:
        return None
    share = statistics.fmean(shares)
    prior = _Z_95**2 / len(shares)
    half_width = math.sqrt(prior * (share * (1 - share) + prior / 4))
    return [
        min(1, max(0, (share + prior / 2 + sign * half_width) / (1 + prior))) for sign in (-1, 1)
    ]
