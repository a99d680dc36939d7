"""Lists the model calls and the sequence lengths of each algorithm's step, and plans them."""

from collections.abc import Sequence
from typing import NamedTuple

from rollmesh.config.recipe import Recipe
from rollmesh.planning.job import Job, ModelCall, StepShape

# Without `plan.completion_tokens`, the mean completion is assumed to be this fraction of the limit.
_DEFAULT_LENGTH_FRACTION = 0.5
# Evaluation runs outside the steps. The planner counts it as this fraction of a step's rows, only
# so that it gets a sensible placement.
_EVALUATION_FRACTION = 0.05


class SequenceLengths(NamedTuple):
    """Lengths in tokens. The longest determine the memory, and the means determine the time."""

    longest_prompt: int
    mean_prompt: float
    longest_answer: int
    mean_answer: float


def size_samples(recipe: Recipe, longest_prompt: int, mean_prompt: float) -> SequenceLengths:
    """Adds the longest and the expected completion length to the given prompt lengths."""
    sampling, mean = recipe.sampling, recipe.plan.completion_tokens
    longest = sampling.max_new_tokens
    if sampling.ignore_eos and not sampling.stop:
        return SequenceLengths(longest_prompt, mean_prompt, longest, longest)
    return SequenceLengths(
        longest_prompt,
        mean_prompt,
        longest,
        min(longest, mean or max(1, _DEFAULT_LENGTH_FRACTION * longest)),
    )


def plan_online(
    job: Job, recipe: Recipe, sizes: SequenceLengths, rewards: Sequence[ModelCall], *, trains: bool
) -> None:
    """Plans an algorithm that generates. Without `trains`, it plans only for evaluation."""
    calls = [ModelCall("generate", job.describe(adapted=False))]
    if trains:
        calls = [ModelCall("train", job.describe()), ModelCall("generate", job.describe(), "train")]
    if trains and recipe.loss.kl > 0:
        calls.append(job.reference_call())
    if trains and recipe.algorithm == "ppo":
        critic = job.describe(scalar_head=True)
        calls += [ModelCall("train_critic", critic), ModelCall("values", critic, "train_critic")]
    batch = recipe.batch
    step = StepShape(
        batch.rows,
        batch.samples,
        updates=batch.updates,
        streams=recipe.stream and recipe.advantage.scale != "batch" and not batch.resample,
        max_staleness=recipe.max_staleness if trains else 0,
    )
    job.make_plan([*calls, *rewards], step, *sizes)


def plan_offline(job: Job, recipe: Recipe, sizes: SequenceLengths, *, trains: bool) -> None:
    """Plans SFT, DPO or reward modelling. Without `trains`, it plans only for evaluation."""
    model = job.describe(scalar_head=recipe.algorithm == "reward", adapted=trains)
    calls = [ModelCall("train", model) if trains else ModelCall("score", model)]
    if trains and recipe.data.eval:
        calls.append(ModelCall("score", model, "train", aside=_EVALUATION_FRACTION))
    if recipe.algorithm == "dpo":
        calls.append(
            ModelCall("reference", job.describe(adapted=False), aside=1 / (recipe.epochs or 1))
        )
    has_pairs = recipe.algorithm != "sft"
    job.make_plan(
        calls, StepShape(recipe.batch.rows, 1 + has_pairs, has_pairs, recipe.batch.updates), *sizes
    )
