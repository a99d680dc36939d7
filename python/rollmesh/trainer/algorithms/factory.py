"""Opens the algorithm that a recipe names."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from rollmesh._engine import core
from rollmesh.config.quantization import QuantizationConfig
from rollmesh.config.recipe import Recipe
from rollmesh.config.unused_keys import find_unused_keys
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import ResumedChoices
from rollmesh.planning.plan_summary import announce_plan
from rollmesh.trainer.algorithms.base import Algorithm
from rollmesh.trainer.algorithms.offline import OfflineAlgorithm
from rollmesh.trainer.algorithms.online import OnlineAlgorithm


@contextlib.contextmanager
def open_algorithm(
    recipe: Recipe,
    place: core.WorkerPool | ClusterSpec,
    *,
    trains: bool,
    earlier: ResumedChoices | None = None,
) -> Iterator[Algorithm[Any]]:
    with contextlib.ExitStack() as stack:
        with _without_gc():
            algorithm: Algorithm[Any] = (
                OnlineAlgorithm(recipe, place, stack, earlier, trains=trains)
                if recipe.is_online
                else OfflineAlgorithm(recipe, place, earlier, trains=trains)
            )
        _print_summary(algorithm, trains)
        yield algorithm


def _print_summary(algorithm: Algorithm[Any], trains: bool) -> None:
    job, recipe = algorithm.job, algorithm.recipe
    progress, calls = job.progress, job.plan.calls
    announce_plan(job)
    for data in algorithm.data.values():
        progress.say(data.summary)
        for warning in data.warnings:
            progress.warn(warning)
    if not trains:
        return
    if recipe.batch.rows < calls["train"].mesh.shape.dp:
        progress.warn(
            f"`batch.rows` is {recipe.batch.rows}, and a row's samples stay together, so some "
            "workers will be idle. Raise it."
        )
    unplaced = (
        f"placement.{name}" for name, call in recipe.placement if call and name not in calls
    )
    formats = recipe.quantization if isinstance(recipe.quantization, QuantizationConfig) else ()
    absent = (
        f"quantization.{name}" for name, each in formats if each and name not in ("base", *calls)
    )
    for key in (*find_unused_keys(recipe), *unplaced, *absent):
        progress.warn(f"`{key}` has no effect on this run of {recipe.algorithm}.")
    if job.pretrained.quantization and recipe.save_dtype != "float32":
        progress.warn(
            "`save_dtype` has no effect, since a run on a quantised base saves only its adapter. "
            "Give `--dtype` to `rollmesh export` instead."
        )


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pauses the garbage collector, which would scan the growing list of rows again and again and
    free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
