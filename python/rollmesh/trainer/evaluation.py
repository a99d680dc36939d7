"""Evaluates a model on the held-out rows, without training or writing anything."""

from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.distributed.launch import Workers
from rollmesh.errors import InputError
from rollmesh.trainer.algorithms.factory import open_algorithm
from rollmesh.trainer.signals import check_workers


def run_evaluation(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    if not recipe.data.eval:
        raise InputError(
            "`data.eval` is not set. Give it, or a Trainer's `eval_data`, the held-out rows."
        )
    workers.collect_logs(None)
    with open_algorithm(recipe, workers.pool, trains=False) as algorithm:
        algorithm.load_for_evaluation()
        result = algorithm.evaluate(core.ExecutionHooks(lambda: check_workers(workers.pool), None))
        algorithm.job.progress.show_evaluation(result)
    return result
