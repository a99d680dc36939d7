"""A run that only evaluates."""

from typing import Any

from rollmesh.algorithms.choice import open_algorithm
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.recipe import Recipe
from rollmesh.stopping import check_workers
from rollmesh.workers.launch import Workers


def run_evaluation(recipe: Recipe, workers: Workers) -> dict[str, Any]:
    if not recipe.data.eval:
        raise InputError("`data.eval` is not set. Give it the rows to evaluate on.")
    workers.collect_logs(None)
    with open_algorithm(recipe, workers.pool, trains=False) as algorithm:
        algorithm.load_for_evaluation()
        result = algorithm.evaluate(core.Monitor(lambda: check_workers(workers.pool), None))
        algorithm.job.progress.show_evaluation(result)
    return result
