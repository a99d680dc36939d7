"""Implements `rollmesh plan`, which plans a recipe and forecasts its run."""

import contextlib
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig
from rollmesh.config.recipe import Recipe
from rollmesh.config.training import EvalConfig
from rollmesh.distributed.launch import open_workers
from rollmesh.errors import InputError
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job, ResumedChoices
from rollmesh.planning.measurements import Measurements, read_other_run
from rollmesh.planning.plan_summary import describe_plan
from rollmesh.planning.run_forecast import RunForecast
from rollmesh.planning.run_shape import RunShape
from rollmesh.planning.step_description import SequenceLengths
from rollmesh.planning.step_model import StepModel
from rollmesh.planning.workloads import (
    plan_offline,
    plan_online,
    size_episodes,
    size_samples,
)
from rollmesh.rewards.models import open_reward_models
from rollmesh.trainer.algorithms.factory import open_algorithm
from rollmesh.trainer.report.timeline import write_timeline
from rollmesh.trainer.training_loop import run_training


def run_plan(
    recipe: Recipe, cluster: str | None, page: Path | None, sample_steps: int = 0
) -> dict[str, Any]:
    """Loads no weights, unless `sample_steps` asks for real steps to measure first."""
    described = ClusterSpec(cluster) if cluster else None
    earlier = None
    if sample_steps:
        earlier = ResumedChoices(measurements=_sample(recipe, sample_steps, is_local=not cluster))
    with contextlib.ExitStack() as stack:
        place: core.WorkerPool | ClusterSpec
        if described:
            place = described
        else:
            workers = stack.enter_context(open_workers(recipe, None))
            workers.collect_logs(None)
            place = workers.pool
        if recipe.plan.prompt_tokens:
            job, data = plan_from_sizes(recipe, place, earlier), {}
        else:
            opened = open_algorithm(recipe, place, trains=True, earlier=earlier)
            algorithm = stack.enter_context(opened)
            job, data = algorithm.job, algorithm.data
        # The 0 lets the single layout, which the plan is compared with, have any tp.
        plan = describe_plan(job) | {
            "one_layout_seconds": core.time_one_layout(job.planner.problem, 0)
        }
        shape = RunShape(job, recipe, data)
        model = StepModel(job, recipe, shape.rows, shape.batch_fill)
        plan["run"] = RunForecast(model, shape, job.measurements).describe()
    if isinstance(place, ClusterSpec) and math.isfinite(place.host_memory_gib):
        plan["cluster_host_memory_gib"] = place.host_memory_gib
    if page:
        write_timeline(job, plan, page)
    return plan


def _sample(recipe: Recipe, steps: int, *, is_local: bool) -> Measurements:
    """Trains a few steps on this machine, and keeps nothing but their measurements. Without
    `is_local`, the recipe's workers and placement are meant for another."""
    # The temporary folder is on the run's disk, whose speed the steps' probe measures.
    disk = next(each for each in recipe.output.absolute().parents if each.is_dir())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".rollmesh-sample-", dir=disk)
    except OSError as error:
        raise InputError(f"{disk}: {error.strerror}. Choose another `output`.") from None
    with scratch as folder:
        changes = {
            "output": Path(folder),
            "steps": steps,
            "epochs": None,
            "data": recipe.data.model_copy(update={"eval": []}),
            "eval": EvalConfig(),
            "loggers": [],
        }
        if not is_local:
            changes |= {"workers": None, "placement": PlacementConfig(), "launcher": "auto"}
        short, started = recipe.model_copy(update=changes), time.monotonic()
        with open_workers(short, None) as workers:
            run_training(short, workers, started=started, saves=False)
        return read_other_run(Path(folder))


def plan_from_sizes(
    recipe: Recipe, place: core.WorkerPool | ClusterSpec, earlier: ResumedChoices | None = None
) -> Job:
    """Plans from the models' configs and the lengths in `plan`, without reading data.

    Time is predicted for those lengths. Memory is planned for the longest sequences that the recipe
    allows, or for the same lengths if it sets no limit.
    """
    job = Job(recipe, place, earlier)
    job.open_others(recipe)
    asked = (recipe.plan.prompt_tokens or 0) + (recipe.plan.completion_tokens or 0)
    if (asked := max(asked, recipe.data.max_tokens or 0)) > job.max_positions:
        job.progress.warn(
            f"the recipe asks for sequences of {asked:,} tokens, but the model has "
            f"{job.max_positions:,} positions, so the plan is for that many. A longer context "
            "needs a config.json that extends it, such as with YaRN."
        )
    if not recipe.is_online:
        plan_offline(job, recipe, _size_rows(recipe, job.pretrained.model), trains=True)
        return job
    if recipe.agent:
        sizes = size_episodes(recipe, job.max_positions, job.planned_work)
    else:
        limit = recipe.data.max_prompt_tokens
        room = job.room_for_prompts(limit)
        prompt = min(room, recipe.plan.prompt_tokens or 1)
        sizes = size_samples(recipe, room if limit else prompt, prompt, job.planned_work)
    rewards = [model.call for model in open_reward_models(job, recipe).values()]
    plan_online(job, recipe, sizes, rewards, trains=True)
    return job


def _size_rows(recipe: Recipe, model: core.ModelSpec) -> SequenceLengths:
    """Returns the lengths for SFT and pairs: the means from `plan`, and the longest from
    `data.max_tokens`."""
    data = recipe.data
    limit = min(model.max_positions, data.max_tokens or model.max_positions)
    prompt, answer = recipe.plan.prompt_tokens or 1, recipe.plan.completion_tokens or 1
    prompt = min(prompt, data.max_prompt_tokens or prompt)
    if prompt + answer > limit:
        prompt, answer = (max(1, part * limit // (prompt + answer)) for part in (prompt, answer))
    if data.max_tokens:  # the largest pair within this limit has the shortest prompt
        return SequenceLengths(1, prompt, limit, answer)
    # The 1 is added because the planner leaves out an answer's last token, which needs room too.
    return SequenceLengths(prompt, prompt, answer + 1, answer)
