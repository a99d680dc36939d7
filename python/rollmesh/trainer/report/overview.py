"""Says how a run went: its outcome, a few figures, and the warnings that its metrics earn."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollmesh.system import run_files
from rollmesh.system.json_lines import read_log
from rollmesh.system.metric_text import HELD_OUT_NAMES, describe_estimate, split_parts
from rollmesh.system.time_left import format_duration, format_seconds
from rollmesh.trainer.best_step import EvaluationRanking
from rollmesh.trainer.health import HealthMonitor
from rollmesh.trainer.report.stored_run import StoredRun
from rollmesh.trainer.sample_tables import list_episodes


class Figure(NamedTuple):
    name: str
    value: str
    note: str


def describe_run(run: StoredRun) -> dict[str, Any]:
    figures = [*_list_held_out_figures(run), _make_training_figure(run), _make_time_figure(run)]
    return {
        "subject": " of ".join(filter(None, (run.recipe.algorithm, run.recipe.model))),
        "outcome": " ".join([_describe_steps(run), *_describe_held_out(run)]),
        "figures": [figure._asdict() for figure in figures],
        "warnings": _replay_warnings(run),
    }


def _describe_steps(run: StoredRun) -> str:
    done, planned = run.steps_done, run.steps_planned
    if planned is None:
        return f"The run has taken {_count_steps(done)}."
    if done >= planned:
        return f"The run finished its {_count_steps(done)}."
    if run.final_step == done:
        return f"The run stopped early, after {done:,} of {_count_steps(planned)}."
    return f"The run has taken {done:,} of {_count_steps(planned)}, and is unfinished."


def _count_steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _describe_held_out(run: StoredRun) -> Iterator[str]:
    key = run.recipe.eval.best or run.main_metric
    results = [each for each in run.evaluations if math.isfinite(each.get(key, math.nan))]
    if len(results) < 2:
        return
    first, last = results[0], results[-1]
    yield (
        f"Held-out {HELD_OUT_NAMES.get(key, key)} went from {describe_estimate(first, key)} at "
        f"step {first['step']:,} to {describe_estimate(last, key)} at step {last['step']:,}."
    )
    by_step = {each["step"]: each for each in results}
    ranking = EvaluationRanking(run.recipe.eval.model_copy(update={"best": key}), by_step)
    best = by_step[ranking.find_best(by_step)]
    if best[key] != last[key]:
        yield f"It was best at step {best['step']:,}, with {best[key]:.3f}."
    if run.model_step not in (None, run.steps_done):
        yield f"The saved model is that of step {run.model_step:,}."


def _list_held_out_figures(run: StoredRun) -> Iterator[Figure]:
    if len(run.evaluations) < 2:
        return
    key, before, after = run.main_metric, run.evaluations[0], run.evaluations[-1]
    pairs = {
        f"Held-out {name}": (before, after, each)
        for each, name in HELD_OUT_NAMES.items()
        if each in after
    }
    parts_before = split_parts(before)
    for part, result in split_parts(after).items():
        pairs[f"{part}: {HELD_OUT_NAMES[key]}"] = (parts_before.get(part, {}), result, key)
    for name, (first, last, each) in pairs.items():
        change = _describe_change(first.get(each, math.nan), last.get(each, math.nan))
        yield Figure(name, change, f"over {last['rows']:,} rows")


def _make_training_figure(run: StoredRun) -> Figure:
    key, count = run.main_metric, math.ceil(len(run.metrics) / 10)

    def mean(entries: list[dict[str, Any]]) -> float:
        values = [each[key] for each in entries if math.isfinite(each.get(key, math.nan))]
        return statistics.fmean(values) if values else math.nan

    return Figure(
        f"Training {HELD_OUT_NAMES[key]}",
        _describe_change(mean(run.metrics[:count]), mean(run.metrics[-count:])),
        f"first and last {_count_steps(count) if count > 1 else 'step'}",
    )


def _describe_change(*values: float) -> str:
    return " → ".join(f"{value:.3f}" if math.isfinite(value) else "none" for value in values)


def _make_time_figure(run: StoredRun) -> Figure:
    seconds, predicted = run.sum_seconds("step"), run.plan.step_seconds
    note = f"{format_seconds(seconds / len(run.metrics))} a step"
    return Figure(
        "Time in steps",
        format_duration(seconds),
        note + (f", {format_seconds(predicted)} predicted" if predicted else ""),
    )


def _replay_warnings(run: StoredRun) -> list[dict[str, Any]]:
    """Returns the first warning of each kind, with all the steps at which it was given."""
    health = HealthMonitor(
        run.plan.dtype, _count_samples_per_step(run), run.steps_done, is_exact=run.plan.is_exact
    )
    warnings: dict[str, dict[str, Any]] = {}
    for metrics in run.metrics:
        for kind, text in health.review(metrics):
            warnings.setdefault(kind, {"text": text, "steps": []})["steps"].append(metrics["step"])
    return list(warnings.values())


def _count_samples_per_step(run: StoredRun) -> int:
    """The recipe's figure is too high for a data set that is smaller than a batch.

    Samples without a reward are counted from the metrics, since an agent's have no line.
    """
    unscored = {each["step"]: each.get("unscored_samples", 0) for each in run.metrics}
    by_step = itertools.groupby(read_log(run.path / run_files.SAMPLES), lambda each: each["step"])
    asked = run.recipe.batch.rows * run.recipe.batch.samples
    for step, samples in by_step:
        scored = sum(each[0].get("reward") is not None for each in list_episodes(samples))
        return min(asked, scored + int(unscored.get(step, 0))) or asked
    return asked
