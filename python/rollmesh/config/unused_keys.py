"""Finds the keys that a recipe sets, but its algorithm does not read."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollmesh.config.recipe import Recipe

_ONLINE = (
    "reward", "reward_processes", "tools", "environment", "sampling", "advantage", "stream",
    "max_staleness", "batch.samples", "batch.resample", "eval.samples", "eval.temperature",
    "eval.pass_reward", "loss.clip_low", "loss.clip_high", "loss.clip_dual", "loss.kl",
    "loss.kl_estimator", "loss.kl_in", "loss.entropy", "loss.max_weight", "data.columns.answer",
)  # fmt: skip
_PAIRS = ("data.columns.chosen", "data.columns.rejected")
_SFT = ("data.columns.completion", "data.columns.messages")
_UNUSED = {
    "grpo": (*_PAIRS, *_SFT, "data.max_tokens", "loss.beta", "critic", "advantage.gae_lambda"),
    "ppo": (*_PAIRS, *_SFT, "data.max_tokens", "loss.beta"),
    "sft": (*_ONLINE, *_PAIRS, "loss.beta", "critic"),
    "dpo": (*_ONLINE, *_SFT, "loss.aggregation", "critic"),
    "reward": (*_ONLINE, *_SFT, "loss.aggregation", "loss.beta", "critic"),
}


def find_unused_keys(recipe: Recipe) -> Iterator[str]:
    changed = recipe.model_dump(exclude_defaults=True)
    return (key for key in _UNUSED[recipe.algorithm] if _has(changed, key))


def _has(tree: Mapping[str, Any], key: str) -> bool:
    name, _, rest = key.partition(".")
    return name in tree and (not rest or _has(tree[name], rest))
