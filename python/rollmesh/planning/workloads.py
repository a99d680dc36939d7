"""Describes each algorithm's graph settings and sequence lengths to the planner."""

from collections.abc import Mapping, Sequence

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError
from rollmesh.models.frozen_model import describe_frozen
from rollmesh.planning.job import Job
from rollmesh.planning.measurements import StepWork
from rollmesh.planning.step_description import ModelCall, SequenceLengths, StepShape

# Without `plan.completion_tokens`, the mean completion is assumed to be this fraction of the limit.
_DEFAULT_LENGTH_FRACTION = 0.5
# Evaluation runs outside the steps. The planner counts it as this fraction of a step's rows, only
# so that it gets a sensible placement.
_EVALUATION_FRACTION = 0.05
_DEFAULT_AGENT_CONTEXT = 4096
# Without `plan.prompt_tokens`, an agent's first prompt is assumed to have this many tokens.
_DEFAULT_AGENT_PROMPT = 256


def has_fixed_lengths(recipe: Recipe) -> bool:
    """Whether every completion runs to `sampling.max_new_tokens`."""
    return recipe.sampling.ignore_eos and not recipe.sampling.stop and not recipe.agent


def find_eval_temperature(recipe: Recipe) -> float:
    own = recipe.eval.temperature
    return recipe.sampling.temperature if own is None else own


def count_eval_samples(recipe: Recipe) -> int:
    """Returns the number of completions that an evaluation samples for each row."""
    return recipe.eval.samples or (recipe.batch.samples if find_eval_temperature(recipe) > 0 else 1)


def size_samples(
    recipe: Recipe, longest_prompt: int, mean_prompt: float, measured: StepWork | None = None
) -> SequenceLengths:
    """Adds the longest and the expected completion length to the given prompt lengths."""
    longest = recipe.sampling.max_new_tokens
    if has_fixed_lengths(recipe):
        return SequenceLengths(longest_prompt, mean_prompt, longest, longest)
    mean, stddev = _expect_answers(recipe, measured, max(1, _DEFAULT_LENGTH_FRACTION * longest))
    return SequenceLengths(longest_prompt, mean_prompt, longest, min(longest, mean), stddev)


def _expect_answers(
    recipe: Recipe, measured: StepWork | None, default: float
) -> tuple[float, float | None]:
    """Returns the mean and any known deviation. `plan.completion_tokens` overrides the mean."""
    mean = recipe.plan.completion_tokens
    if not measured:
        return mean or default, None
    scale = mean / measured.completion_tokens if mean else 1
    stddev = measured.completion_stddev
    return scale * measured.completion_tokens, stddev and scale * stddev


def find_agent_context(recipe: Recipe, positions: int) -> int:
    """Returns the most tokens in a call of the recipe's agent. `positions` is the model's limit."""
    assert recipe.agent
    context = recipe.agent.max_context or min(positions, _DEFAULT_AGENT_CONTEXT)
    if context > positions:
        raise InputError(
            f"`agent.max_context` is {context}, but the model has {positions} positions. Lower it."
        )
    return context


def size_episodes(
    recipe: Recipe, positions: int, measured: StepWork | None = None
) -> SequenceLengths:
    """Returns the lengths of an agent's sequences, each of which may fill the context."""
    context = find_agent_context(recipe, positions)
    prompt = min(recipe.plan.prompt_tokens or _DEFAULT_AGENT_PROMPT, context // 2)
    mean_prompt = min(measured.prompt_tokens, context) if measured else prompt
    mean, stddev = _expect_answers(recipe, measured, recipe.sampling.max_new_tokens)
    return SequenceLengths(
        prompt, mean_prompt, context - prompt, min(mean, context - prompt), stddev
    )


def list_calls(
    job: Job,
    algorithm: core.GraphSettings,
    rewards: Sequence[ModelCall] = (),
    *,
    scalar_head: bool = False,
    off_step_shares: Mapping[str, float] | None = None,
) -> list[ModelCall]:
    """Lists the model calls of the algorithm's graph, each with the model that it computes.

    `scalar_head` says that the policy is a reward model. `off_step_shares` gives the work per step,
    as a fraction of a batch, of each call that runs before or between steps.
    """
    specs = core.list_model_calls(algorithm)
    trains = any(spec.kind == core.CallKind.train for spec in specs)
    reward_calls = {call.name: call for call in rewards}

    def make_call(spec: core.CallSpec) -> ModelCall:
        match spec.role:
            case core.ModelRole.policy:
                model = job.describe(scalar_head=scalar_head, adapted=trains)
            case core.ModelRole.reference:
                model = describe_frozen(job.reference)
            case core.ModelRole.teacher:
                model = describe_frozen(job.others["teacher"])
            case core.ModelRole.critic:
                model = job.describe(scalar_head=True)
            case core.ModelRole.reward:
                return reward_calls[spec.name]
        share = (off_step_shares or {}).get(spec.name, 0)
        return ModelCall(spec.name, model, spec.kind, spec.weight_source, share)

    return [make_call(spec) for spec in specs]


def plan_online(
    job: Job, recipe: Recipe, sizes: SequenceLengths, rewards: Sequence[ModelCall], *, trains: bool
) -> None:
    """Plans an algorithm that generates. Without `trains`, it plans only for evaluation."""
    batch, loss = recipe.batch, recipe.loss
    algorithm = core.GraphSettings(
        core.GraphKind.online if trains else core.GraphKind.evaluation,
        has_reference=loss.kl > 0,
        has_critic=recipe.algorithm == "ppo",
        has_lora=job.is_base_the_reference,
        has_turns=bool(recipe.tools or recipe.environment),
        kl_in_reward=loss.kl > 0 and loss.kl_in == "reward",
        whitens=recipe.advantage.scale.startswith("batch"),
        streams=recipe.stream,
        # An agent runs ahead without a stale copy of the weights.
        max_staleness=recipe.max_staleness if trains and not recipe.agent else 0,
        resample=batch.resample,
        reward_models=[call.name for call in rewards],
        has_teacher="teacher" in job.others,
    )
    step = StepShape(
        batch.rows, batch.samples, algorithm, updates=batch.updates, iterations=batch.iterations
    )
    job.make_plan(list_calls(job, algorithm, rewards), step, sizes)


def plan_offline(job: Job, recipe: Recipe, sizes: SequenceLengths, *, trains: bool) -> None:
    """Plans SFT, DPO or reward modelling. Without `trains`, it plans only for evaluation."""
    algorithm = core.GraphSettings(
        core.GraphKind.offline if trains else core.GraphKind.scoring,
        has_reference=recipe.algorithm == "dpo",
        has_eval_set=bool(recipe.data.eval),
    )
    shares = {"score": _EVALUATION_FRACTION if trains else 0, "reference": 1 / (recipe.epochs or 1)}
    calls = list_calls(
        job, algorithm, scalar_head=recipe.algorithm == "reward", off_step_shares=shares
    )
    has_pairs = recipe.algorithm != "sft"
    # A row has two sequences if it is a preference pair, and one otherwise.
    batch = recipe.batch
    step = StepShape(
        batch.rows, 1 + has_pairs, algorithm, has_pairs, batch.updates, batch.iterations
    )
    job.make_plan(calls, step, sizes)
