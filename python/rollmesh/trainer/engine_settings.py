"""Converts a recipe's sampling, loss, advantage and optimiser settings to the engine's types."""

from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe, Settings
from rollmesh.config.training import OptimizerConfig
from rollmesh.planning.job import Job


def distribution(job: Job, temperature: float) -> core.Distribution:
    settings = job.settings.sampling
    truncation = core.Truncation(top_k=settings.top_k, top_p=settings.top_p)
    return core.Distribution(
        temperature=temperature, truncation=truncation, banned=job.tokenizer.unknown_ids
    )


def sampling(
    job: Job, samples: int, temperature: float, *, has_turns: bool = False
) -> core.SamplingParams:
    settings = job.settings.sampling
    return core.SamplingParams(
        seed=job.settings.seed,
        samples=samples,
        max_new_tokens=settings.max_new_tokens,
        distribution=distribution(job, temperature),
        end_ids=[] if settings.ignore_eos else job.tokenizer.end_ids,
        stops=settings.stop,
        has_turns=has_turns,
    )


def loss_config(settings: Settings, kind: str, *, is_stale: bool = False) -> core.LossConfig:
    loss = settings.loss
    # The "-norm" aggregation is Dr. GRPO's: each sequence's sum is divided by `max_new_tokens`.
    is_normed = loss.aggregation.endswith("-norm")
    return core.LossConfig(
        kind=_member(core.LossKind, kind),
        aggregation=_member(core.Aggregation, loss.aggregation.removesuffix("-norm")),
        scale=1 / settings.sampling.max_new_tokens if is_normed else 1,
        clip_low=loss.clip_low,
        clip_high=loss.clip_high,
        clip_dual=loss.clip_dual or 0,
        max_weight=loss.max_weight if is_stale else 0,  # truncated importance sampling; 0 is off
        kl=loss.kl if loss.kl_in == "loss" else 0,
        kl_estimator=_member(core.KlEstimator, loss.kl_estimator),
        entropy=loss.entropy,
        beta=loss.beta,
        balancing=loss.router_aux_loss_coef,
    )


def advantage_config(recipe: Recipe) -> core.AdvantageConfig:
    settings, loss = recipe.advantage, recipe.loss
    longest = recipe.sampling.max_new_tokens
    # DAPO's overlong penalty grows over this many tokens before `max_new_tokens`.
    overlong = round(settings.overlong_share * longest)
    return core.AdvantageConfig(
        baseline=_member(core.Baseline, settings.baseline),
        scale=_member(core.AdvantageScale, settings.scale),
        epsilon=settings.epsilon,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda if settings.baseline == "critic" else 1,
        kl=loss.kl if loss.kl_in == "reward" else 0,
        kl_estimator=_member(core.KlEstimator, loss.kl_estimator),
        overlong=core.Range(longest - overlong, overlong),
        overlong_penalty=settings.overlong_penalty,
    )


def optimizer_config(settings: OptimizerConfig, lr: float, steps: int) -> core.OptimizerConfig:
    return core.OptimizerConfig(
        method=_member(core.OptimizerKind, settings.name),
        schedule=core.LrSchedule(
            peak=lr,
            decay=_member(core.LrDecay, settings.schedule),
            warmup_steps=settings.warmup_steps,
            steps=steps,
        ),
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
    )


def _member(kind: type, name: str) -> Any:
    return getattr(kind, name.replace("-", "_"))
