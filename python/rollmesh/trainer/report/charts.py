"""Arranges runs' metrics into groups of charts, and sets the constant ones aside."""

import dataclasses
import fnmatch
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from rollmesh.system.metric_text import HELD_OUT_NAMES, split_parts
from rollmesh.trainer.report.stored_run import StoredRun

_MAX_POINTS = 400


@dataclasses.dataclass(frozen=True)
class _Chart:
    title: str
    patterns: str  # the keys that it shows, as shell patterns between spaces
    # A `share` is shown in percent. A `magnitude` is logarithmic if it spans a factor of 100.
    axis: Literal["free", "from zero", "share", "magnitude"] = "free"
    is_noisy: bool = True  # whether it is smoothed, and its outliers are left off the axis


_LOSS = _Chart("Loss", "loss")
# A key goes to the first chart that matches it.
_GROUPS = {
    "Learning": [
        _Chart("KL to the teacher", "divergence", "from zero"),
        _Chart("Reward", "reward"),
        _LOSS,
        _Chart("Accuracy", "accuracy", "share"),
        _Chart("Token accuracy", "token_accuracy", "share"),
        _Chart("Each reward", "reward/*"),
        _Chart("Held-out pass@k", "pass@*", "share"),
        _Chart("Rewards of the answers", "margin chosen_reward rejected_reward"),
        _Chart("Log-probabilities of the answers", "chosen_logprob rejected_logprob"),
    ],
    "Completions": [
        _Chart("Length in tokens", "completion_tokens", "from zero"),
        _Chart("Entropy", "entropy", "from zero"),
        _Chart("Cut-off samples and flat groups", "cut_off flat_groups", "share"),
        _Chart("Turns and tool calls", "turns tool_calls", "from zero"),
        _Chart("The agent's calls of the model", "calls", "from zero"),
    ],
    "Optimisation": [
        _Chart("KL to the reference model", "kl", "from zero"),
        _Chart("Gradient norm", "grad_norm critic/grad_norm", "magnitude"),
        _Chart("Learning rate", "lr critic/lr", "from zero", is_noisy=False),
        _Chart("Value loss", "critic/loss", "magnitude"),
        _Chart("Clipped tokens", "clipped critic/clipped", "share"),
        _Chart("Log-probability gap", "logprob_gap", "from zero", is_noisy=False),
        _Chart("Staleness in updates", "staleness", "from zero"),
    ],
    "Failures": [
        _Chart("Samples", "failed_rewards unscored_samples", "from zero", is_noisy=False),
        _Chart("Episodes", "failed_episodes restarted_episodes", "from zero", is_noisy=False),
        _Chart("Tool calls", "failed_tool_calls", "from zero", is_noisy=False),
        _Chart("Skipped updates", "*skipped_updates", "from zero", is_noisy=False),
    ],
    "Speed": [
        _Chart("Seconds", "step_seconds generate_seconds train_seconds", "from zero"),
        _Chart("Tokens", "*trained_tokens reused_tokens", "from zero"),
    ],
}
_OTHERS = "Other metrics"
_NOT_CHARTED = ("step", "epoch", "rows", "samples")


@dataclasses.dataclass
class _Series:
    """One run's values of one key, in training or in evaluation."""

    run: int
    key: str
    is_held_out: bool
    part: str = ""
    steps: list[int] = dataclasses.field(default_factory=list)
    values: list[float] = dataclasses.field(default_factory=list)
    intervals: list[list[float] | None] = dataclasses.field(default_factory=list)

    @property
    def label(self) -> str:
        return self.part or (f"held-out {self.key}" if self.is_held_out else self.key)


def arrange_metrics(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """Returns the groups of charts, and each run's value of the series that no run changed."""
    series = [each for index, run in enumerate(runs) for each in _list_series(run, index)]
    main = {run.main_metric for run in runs}
    # A main metric that never moves is the news, so it keeps its chart.
    charted = {each.label for each in series if len(set(each.values)) > 1 or each.key in main}
    constants: dict[str, list[float | None]] = {}
    by_chart: dict[tuple[str, _Chart], list[_Series]] = {
        (group, chart): [] for group, charts in _GROUPS.items() for chart in charts
    }
    for each in series:
        if each.part or each.label in charted:
            by_chart.setdefault(_find_chart(each, main), []).append(each)
        else:
            constants.setdefault(each.label, [None] * len(runs))[each.run] = each.values[0]
    groups: dict[str, list[dict[str, Any]]] = {group: [] for group in (*_GROUPS, _OTHERS)}
    for (group, chart), members in by_chart.items():
        groups[group] += _draw(chart, members, runs)
    return {
        "groups": [{"title": title, "charts": each} for title, each in groups.items() if each],
        "constants": sorted(constants.items()),
    }


def _list_series(run: StoredRun, index: int) -> list[_Series]:
    found: dict[tuple[str, bool, str], _Series] = {}

    def add(entry: dict[str, Any], key: str, step: int, is_held_out: bool, part: str = "") -> None:
        value = entry.get(key)
        if key not in _NOT_CHARTED and isinstance(value, int | float) and math.isfinite(value):
            name = key, is_held_out, part
            each = found.get(name) or found.setdefault(name, _Series(index, *name))
            each.steps.append(step)
            each.values.append(value)
            each.intervals.append(entry.get(f"{key}_interval"))

    for entry in run.metrics:
        for key in entry:
            add(entry, key, entry["step"], False)
    for entry in run.evaluations:
        parts = split_parts(entry)
        for key in entry:
            if not key.startswith(tuple(f"{part}/" for part in parts)):
                add(entry, key, entry["step"], True)
        for (part, result), key in itertools.product(parts.items(), HELD_OUT_NAMES):
            add(result, key, entry["step"], True, part)
    return list(found.values())


def _find_chart(series: _Series, main: set[str]) -> tuple[str, _Chart]:
    if series.part:
        title = f"Held-out {HELD_OUT_NAMES[series.key]} of each part"
        return "Learning", _Chart(title, series.key)
    if series.key == "loss" and "loss" not in main:  # a policy gradient's loss shows no progress
        return "Optimisation", _LOSS
    for group, charts in _GROUPS.items():
        for chart in charts:
            if any(fnmatch.fnmatchcase(series.key, each) for each in chart.patterns.split()):
                return group, chart
    return _OTHERS, _Chart(series.key, series.key)


def _draw(
    chart: _Chart, members: Sequence[_Series], runs: Sequence[StoredRun]
) -> Iterator[dict[str, Any]]:
    """With one run, colours tell keys apart. With several they tell runs apart, so each key gets
    its own chart."""
    by_name: dict[str, list[_Series]] = {}
    for each in members:
        by_name.setdefault(each.part or each.key, []).append(each)
    style = {"axis": chart.axis, "is_noisy": chart.is_noisy}
    is_alone = len(by_name) == 1
    if len(runs) == 1 and members:
        # Beside a single key there is room for a colour and intervals for its held-out values.
        lines = [
            _to_line(
                each,
                each.label,
                int(each.is_held_out) if is_alone else colour,
                has_interval=is_alone,
            )
            for colour, named in enumerate(by_name.values())
            for each in named
        ]
        yield {"title": chart.title, "lines": lines, **style}
        return
    for name, named in by_name.items():
        lines = [
            _to_line(each, runs[each.run].name + " held-out" * each.is_held_out, each.run)
            for each in named
        ]
        title = chart.title if is_alone else f"{chart.title}: {name}"
        yield {"title": title, "lines": lines, **style}


def _to_line(
    series: _Series, name: str, colour: int, *, has_interval: bool = True
) -> dict[str, Any]:
    size = math.ceil(len(series.steps) / _MAX_POINTS)

    def thin(values: Sequence[float]) -> list[float]:
        return [statistics.fmean(values[at : at + size]) for at in range(0, len(values), size)]

    line = {
        "name": name,
        "colour": colour,
        "is_held_out": series.is_held_out,
        "x": [round(step) for step in thin(series.steps)],
        "y": thin(series.values),
    }
    if has_interval and size == 1 and all(series.intervals):
        line["intervals"] = series.intervals
    return line
