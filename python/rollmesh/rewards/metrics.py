"""Keeps the metrics and sample columns that arise while scoring, until their step is logged."""

import collections
import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollmesh.rewards.completion import SampleKey
from rollmesh.user_code.protocol import RewardLog

# Rewards become float32 on their way to the loss. Sums of such numbers cannot overflow a double.
_LARGEST_FLOAT32 = 3.4028234e38
_COUNTS = ("failed_rewards", "failed_tool_calls", "failed_episodes", "restarted_episodes")


def is_finite(value: float) -> bool:
    return abs(value) <= _LARGEST_FLOAT32


@dataclass
class RolloutMetrics:
    """The metrics and logged columns of one or more batches."""

    values: list[tuple[str, float]] = field(default_factory=list)
    logged_values: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    # The columns that reward functions have added to each sample through `log_extra`.
    logged_columns: dict[SampleKey, dict[str, Any]] = field(default_factory=dict)
    # What each source gave each sample, by the source's label, if the run has several sources.
    rewards: dict[SampleKey, dict[str, float | None]] = field(default_factory=dict)
    # What samples.jsonl shows of each of an agent's calls, and of the turns of any other sample.
    calls: dict[SampleKey, list[dict[str, Any]]] = field(default_factory=dict)
    messages: dict[SampleKey, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, name: str, value: float) -> None:
        self.values.append((name, value))

    def add_log(self, log: RewardLog, samples: Sequence[SampleKey]) -> None:
        self.logged_values += log.metrics
        for column, entries in log.columns.items():
            for sample, entry in zip(samples, entries, strict=False):
                self.logged_columns.setdefault(sample, {})[column] = as_json(entry)

    def extend(self, other: "RolloutMetrics") -> None:
        self.values += other.values
        self.logged_values += other.logged_values
        self.logged_columns |= other.logged_columns
        self.rewards |= other.rewards
        self.calls |= other.calls
        self.messages |= other.messages

    def metrics(self, taken: Container[str]) -> dict[str, float]:
        """Returns each metric's mean, or the sum for a count of failures. A logged metric whose
        name is in `taken`, or is one of Rollmesh's own, gets the prefix `logged/`."""
        own = {
            name: sum(values) if name in _COUNTS else statistics.fmean(values)
            for name, values in _gather(self.values).items()
        }
        return own | {
            f"logged/{name}" if name in taken or name in own else name: statistics.fmean(values)
            for name, values in _gather(self.logged_values).items()
        }

    def columns(self, sample: SampleKey, taken: Container[str]) -> dict[str, Any]:
        return {
            f"logged/{name}" if name in taken else name: entry
            for name, entry in self.logged_columns.get(sample, {}).items()
        }


def _gather(entries: Sequence[tuple[str, float]]) -> dict[str, list[float]]:
    columns = collections.defaultdict(list)
    for name, value in entries:
        if is_finite(value):
            columns[name].append(value)
    return dict(sorted(columns.items()))


def as_json(entry: object) -> object:
    if isinstance(entry, dict):
        return {key: as_json(value) for key, value in entry.items()}
    if isinstance(entry, list | tuple):
        return [as_json(value) for value in entry]
    if isinstance(entry, float):
        return entry if math.isfinite(entry) else None
    return entry if entry is None or isinstance(entry, str | int) else str(entry)
