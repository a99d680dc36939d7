"""Evaluates a model on the held-out rows, without training or writing anything."""

import functools
from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.distributed.launch import Workers
from rollmesh.errors import InputError
from rollmesh.trainer.algorithms.factory import open_algorithm
from rollmesh.trainer.signals import check_workers


def run_evaluation(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    """Returns the `metrics` and the `samples` of an evaluation."""
    if not recipe.data.eval:
        raise InputError(
            "`data.eval` is not set. Give it, or a Trainer's `eval_data`, the held-out rows."
        )
    if recipe.algorithm == "dpo" and not recipe.reference:
        raise InputError(
            "DPO's loss compares a model with the one that it started from. Name that one in "
            "`reference`."
        )
    workers.collect_logs(None)
    check = functools.partial(check_workers, workers.pool)
    with open_algorithm(recipe, workers.pool, trains=False) as algorithm:
        algorithm.load_for_evaluation(check)
        result = algorithm.evaluate(core.ExecutionHooks(check, None))
        algorithm.job.progress.show_evaluation(result.metrics)
    return result._asdict()
