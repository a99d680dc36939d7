"""The calls and the sizes of a step of each algorithm."""

from collections.abc import Sequence
from typing import NamedTuple

from rollmesh.config.recipe import Recipe
from rollmesh.planning.job import Call, Job, Step

# Where nobody knows how long answers will be, this share of their limit.
_USUAL_LENGTH = 0.5
# Of the work of a step, for a call that is no part of one. It only weighs that call's placement.
_EVALUATION_SHARE = 0.05


class Sizes(NamedTuple):
    """In tokens."""

    longest_prompt: int
    mean_prompt: float
    longest_answer: int
    mean_answer: float


def size_samples(recipe: Recipe, longest_prompt: int, mean_prompt: float) -> Sizes:
    sampling, mean = recipe.sampling, recipe.plan.completion_tokens
    longest = sampling.max_new_tokens
    if sampling.ignore_eos and not sampling.stop:
        return Sizes(longest_prompt, mean_prompt, longest, longest)
    return Sizes(
        longest_prompt, mean_prompt, longest, min(longest, mean or max(1, _USUAL_LENGTH * longest))
    )


def plan_online(
    job: Job, recipe: Recipe, sizes: Sizes, rewards: Sequence[Call], *, trains: bool
) -> None:
    calls = [Call("generate", job.describe(adapted=False))]
    if trains:
        calls = [Call("train", job.describe()), Call("generate", job.describe(), "train")]
    if trains and recipe.loss.kl > 0:
        calls.append(job.reference_call())
    if trains and recipe.algorithm == "ppo":
        critic = job.describe(scalar_head=True)
        calls += [Call("train_critic", critic), Call("values", critic, "train_critic")]
    batch = recipe.batch
    step = Step(
        batch.rows,
        batch.samples,
        updates=batch.updates,
        streams=recipe.stream and recipe.advantage.scale != "batch" and not batch.resample,
        max_staleness=recipe.max_staleness if trains else 0,
    )
    job.fit([*calls, *rewards], step, *sizes)


def plan_offline(job: Job, recipe: Recipe, sizes: Sizes, *, trains: bool) -> None:
    model = job.describe(scalar_head=recipe.algorithm == "reward", adapted=trains)
    calls = [Call("train", model) if trains else Call("score", model)]
    if trains and recipe.data.eval:
        calls.append(Call("score", model, "train", aside=_EVALUATION_SHARE))
    if recipe.algorithm == "dpo":
        calls.append(Call("reference", job.describe(adapted=False), aside=1 / (recipe.epochs or 1)))
    has_pairs = recipe.algorithm != "sft"
    job.fit(calls, Step(recipe.batch.rows, 1 + has_pairs, has_pairs, recipe.batch.updates), *sizes)
