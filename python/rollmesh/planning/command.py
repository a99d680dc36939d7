"""`rollmesh plan`: a plan for a recipe, with no weight loaded."""

import contextlib
import math
from pathlib import Path
from typing import Any

from rollmesh.algorithms.choice import open_algorithm
from rollmesh.engine import core
from rollmesh.job import Job
from rollmesh.planning.clusters import Cluster
from rollmesh.planning.description import describe_plan
from rollmesh.planning.problems import Sizes, plan_offline, plan_online, size_samples
from rollmesh.recipe import Recipe
from rollmesh.report.timeline import write_timeline
from rollmesh.rewards.models import open_reward_models
from rollmesh.workers.launch import open_workers


def run_plan(recipe: Recipe, cluster: str | None, page: Path | None) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        place: core.Pool | Cluster
        if cluster:
            place = Cluster(cluster)
        else:
            workers = stack.enter_context(open_workers(recipe, None))
            workers.collect_logs(None)
            place = workers.pool
        if recipe.plan.prompt_tokens:
            job = plan_from_sizes(recipe, place)
        else:
            job = stack.enter_context(open_algorithm(recipe, place, trains=True)).job
        plan = describe_plan(job) | {"one_layout_seconds": core.time_one_layout(job.problem, 0)}
    if page:
        write_timeline(job, plan, page)
    return plan


def plan_from_sizes(recipe: Recipe, place: core.Pool | Cluster) -> Job:
    """It reads only the models' configs."""
    job = Job(recipe, place)
    prompt, answer = recipe.plan.prompt_tokens or 1, recipe.plan.completion_tokens or 1
    prompt = min(prompt, recipe.data.max_prompt_tokens or prompt)
    if not recipe.is_online:
        share = min(1, (recipe.data.max_tokens or math.inf) / (prompt + answer))
        prompt, answer = (max(1, int(share * tokens)) for tokens in (prompt, answer))
        plan_offline(job, recipe, Sizes(prompt, prompt, answer, answer), trains=True)
        return job
    rewards = [model.call for model in open_reward_models(job, recipe).values()]
    plan_online(job, recipe, size_samples(recipe, prompt, prompt), rewards, trains=True)
    return job
