"""Chooses the metrics that people read first, and writes them as short text."""

from collections.abc import Mapping
from typing import Any

from rollmesh.system.time_left import format_duration

# The names of the metrics that sum up an evaluation. The first that a run has is its main metric.
HELD_OUT_NAMES = {
    "reward": "reward",
    "divergence": "KL",
    "loss": "loss",
    "accuracy": "accuracy",
    "token_accuracy": "token accuracy",
}
_STEP_FORMATS = {
    "epoch": "epoch {:.2f}",
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "accuracy": "accuracy {:.2f}",
    "token_accuracy": "token accuracy {:.2f}",
    "margin": "margin {:.3g}",
    "divergence": "KL {:.3g}",
    "kl": "KL {:.3g}",
    "critic/loss": "value loss {:.3g}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.3g}",
    "completion_tokens": "length {:.1f}",
}


def find_main_metric(metrics: Mapping[str, Any]) -> str:
    return next((key for key in HELD_OUT_NAMES if key in metrics), "loss")


def describe_step(metrics: Mapping[str, float]) -> list[str]:
    hidden = "kl" if "divergence" in metrics else None  # with a teacher, "KL" means the KL to it
    fields = [
        template.format(metrics[key])
        for key, template in _STEP_FORMATS.items()
        if key in metrics and key != hidden
    ]
    if (seconds := metrics.get("step_seconds")) is not None:
        fields.append(f"{seconds:.1f} s" if seconds < 60 else format_duration(seconds))
    return fields


def describe_evaluation(result: Mapping[str, Any]) -> str:
    fields = [
        f"{name} {describe_estimate(result, key)}"
        for key, name in HELD_OUT_NAMES.items()
        if key in result
    ]
    return ", ".join([*fields, f"over {result['rows']:,} rows"])


def describe_estimate(result: Mapping[str, Any], key: str) -> str:
    """Returns a held-out metric's value, with its confidence interval if it has one."""
    interval = result.get(f"{key}_interval")
    return f"{result[key]:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def split_parts(result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the metrics of each held-out file or data source, by the part's name."""
    main = find_main_metric(result)
    # A reward may have a metric of its own that is called "rows".
    prefixes = (key.removesuffix("/rows") for key in result if key.endswith("/rows"))
    parts = [prefix for prefix in prefixes if f"{prefix}/{main}" in result]
    return {
        part: {
            key.removeprefix(f"{part}/"): value
            for key, value in result.items()
            if key.startswith(f"{part}/")
        }
        for part in parts
    }
