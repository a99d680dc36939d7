"""Samples and scores held-out rows."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rollmesh.dataset import Dataset
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.job import Job, open_job
from rollmesh.recipe import Recipe
from rollmesh.stopping import check_workers
from rollmesh.workers.launch import Workers

# The engine admits as many of these as its cache holds, and the next as each one ends.
_BATCH_ROWS = 1024
_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def run_evaluation(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    if not recipe.data.eval:
        raise InputError("`data.eval` is not set. Give it the rows to evaluate on.")
    workers.collect_logs(None)
    with open_job(recipe, workers.pool, trains=False) as job:
        assert job.eval_data
        sampler = job.open_sampler(job.load_model("generate"))
        result = evaluate(
            job, job.eval_data, sampler, core.Monitor(lambda: check_workers(job.pool), None)
        )
        job.scorer.require_success()
    return result


def evaluate(
    job: Job, data: Dataset, sampler: core.Sampler, monitor: core.Monitor
) -> dict[str, Any]:
    recipe = job.recipe
    settings = recipe.eval
    temperature = (
        recipe.sampling.temperature if settings.temperature is None else settings.temperature
    )
    samples = settings.samples or (recipe.batch.samples if temperature > 0 else 1)
    # Every evaluation draws step 0's noise, so that two of them differ by their weights alone.
    front = job.front(data, ((0, rows) for rows in data.batches(_BATCH_ROWS)), monitor)
    rewards: list[list[float | None]] = []
    with job.progress.bar("evaluating", len(data.rows)) as advance:

        def observe(group: core.Group) -> None:
            rewards.append([sample.reward for sample in group.samples])
            advance()

        core.evaluate(sampler, job.sampling(samples, temperature), front, observe)
    result = summarise(rewards, settings.pass_reward) | job.scorer.take_metrics()
    job.progress.show_evaluation(result)
    return result


def summarise(rewards: Sequence[Sequence[float | None]], pass_reward: float) -> dict[str, Any]:
    """Intervals are 95%, and count rows, since a row's samples are not independent."""
    samples = len(rewards[0])
    scored = [[reward for reward in row if reward is not None] for row in rewards]
    means = [statistics.fmean(row) for row in scored if row]
    mean = statistics.fmean(means) if means else math.nan
    is_binary = all(reward in (0, 1) for row in scored for reward in row)
    result: dict[str, Any] = {
        "reward": mean,
        "reward_interval": _share_interval(means) if is_binary else _mean_interval(means),
        "rows": len(rewards),
        "samples": len(rewards) * samples,
        "unscored_samples": len(rewards) * samples - sum(map(len, scored)),
    }
    passes = [sum(reward >= pass_reward for reward in row) for row in scored]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        # The chance that k of a row's samples, taken at random, hold one that passes.
        chances = [1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passes]
        result[f"pass@{k}"] = statistics.fmean(chances)
        result[f"pass@{k}_interval"] = _share_interval(chances)
    return result


def _mean_interval(values: Sequence[float]) -> list[float] | None:
    if len(values) < 2:
        return None
    reach = _Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - reach, statistics.fmean(values) + reach]


def _share_interval(shares: Sequence[float]) -> list[float] | None:
    """Wilson's, which stays honest at 0 and 1. For shares between them it errs on the wide side."""
    if not shares:
        return None
    share = statistics.fmean(shares)
    prior = _Z_95**2 / len(shares)
    reach = math.sqrt(prior * (share * (1 - share) + prior / 4))
    return [min(1, max(0, (share + prior / 2 + sign * reach) / (1 + prior))) for sign in (-1, 1)]
