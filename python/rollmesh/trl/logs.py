"""Gives a run's metrics the names that TRL logs them under."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rollmesh.errors import InputError
from rollmesh.system.metric_text import split_parts
from rollmesh.trainer.sample_tables import LoggedSample, count_tokens, is_cut_off, list_episodes

_NAMES = {
    "lr": "learning_rate",
    "token_accuracy": "mean_token_accuracy",
    "completion_tokens": "completions/mean_length",
    "cut_off": "completions/clipped_ratio",
    "flat_groups": "frac_reward_zero_std",
    "clipped": "clip_ratio/region_mean",
    "tool_calls": "tools/call_frequency",
    "step_seconds": "step_time",
}
_DPO_NAMES = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
}


class MetricNames:
    def __init__(
        self, algorithm: str, rewards: Mapping[str, float], eval_names: Sequence[str]
    ) -> None:
        """`rewards` has each reward's weight. `eval_names` are the keys of `eval_dataset`, if that
        is a dict."""
        self._algorithm = algorithm
        self._rewards = rewards
        self._eval_names = eval_names
        self._names = _NAMES | (_DPO_NAMES if algorithm == "dpo" else {})

    def of_step(
        self, metrics: Mapping[str, Any], samples: Sequence[LoggedSample]
    ) -> dict[str, float]:
        own = {key: value for key, value in metrics.items() if key not in ("step", "epoch")}
        return self._rename(own) | self._summarise(samples)

    def of_evaluation(
        self, metrics: Mapping[str, Any], samples: Sequence[LoggedSample], prefix: str = "eval"
    ) -> dict[str, float]:
        """A named data set's metrics get its name after the prefix, as in TRL."""
        tables = {prefix: self._rename(metrics) | self._summarise(samples)}
        by_part = split_parts(metrics)
        for name in self._eval_names:
            part = by_part.get(name)
            tables[f"{prefix}_{name}"] = self._rename(part) if part else tables[prefix]
        parts = tuple(f"{name}/" for name in self._eval_names)
        return {
            f"{start}_{key}": value
            for start, table in tables.items()
            for key, value in table.items()
            if not key.startswith(parts)
        }

    def find_own_name(self, metric_for_best_model: str) -> str:
        """Returns the `eval.best` that stands for TRL's name of a held-out metric."""
        name, part = metric_for_best_model.removeprefix("eval_"), ""
        for each in self._eval_names:
            if name.startswith(f"{each}_"):
                name = name.removeprefix(f"{each}_")
                part = f"{each}/" if len(self._eval_names) > 1 else ""
        if name == "loss" and self._algorithm == "grpo":
            raise InputError(
                "`metric_for_best_model` is the loss, which says nothing about held-out samples. "
                'Set it to "reward".'
            )
        return part + next((own for own, theirs in self._names.items() if theirs == name), name)

    def _rename(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        if self._algorithm == "reward" and "chosen_reward" in numbers:
            numbers["mean_reward"] = (numbers["chosen_reward"] + numbers["rejected_reward"]) / 2
        return {self._names.get(key, key): value for key, value in numbers.items()}

    def _summarise(self, samples: Sequence[LoggedSample]) -> dict[str, float]:
        if not (episodes := list(list_episodes(samples))):
            return {}
        summary = {"reward_std": _describe([each[0]["reward"] for each in episodes])[1]}
        if lengths := [count_tokens(each) for each in episodes if "completion_ids" in each[0]]:
            ended = [count_tokens(each) for each in episodes if not is_cut_off(each)] or [0]
            summary |= {
                "completions/min_length": min(lengths),
                "completions/max_length": max(lengths),
                "completions/min_terminated_length": min(ended),
                "completions/mean_terminated_length": statistics.fmean(ended),
                "completions/max_terminated_length": max(ended),
            }
        by_source = [self._split_reward(each[0]) for each in episodes]
        for name in by_source[0]:
            mean, deviation = _describe([each[name] for each in by_source])
            summary |= {f"rewards/{name}/mean": mean, f"rewards/{name}/std": deviation}
        return summary

    def _split_reward(self, sample: LoggedSample) -> Mapping[str, float | None]:
        """A sample lists its rewards only if it has several."""
        if "rewards" in sample or not self._rewards:
            return dict(sample.get("rewards", {}))
        (name, weight), total = next(iter(self._rewards.items())), sample["reward"]
        return {name: total / weight if total and weight else total}


def _describe(values: Sequence[float | None]) -> tuple[float, float]:
    """Returns the mean and the standard deviation, or NaN for either if too few are known."""
    known = [value for value in values if value is not None]
    return (
        statistics.fmean(known) if known else math.nan,
        statistics.stdev(known) if len(known) > 1 else math.nan,
    )
