"""Gathers runs' logs into one page, which needs no other file and no network."""

import json
import math
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.files import write_whole
from rollmesh.json_lines import read_log

# The page shows this much of a long run. Its logs keep everything.
_POINTS = 400
_SAMPLED_STEPS = 20
_GROUPS_PER_STEP = 8
_SAMPLES_PER_GROUP = 32
_CHARACTERS = 4000


def write_report(runs: Sequence[Path], path: Path) -> None:
    names = [run.resolve().name for run in runs]
    labels = names if len(set(names)) == len(names) else map(str, runs)
    write_page(
        "page", [_read_run(run, label) for run, label in zip(runs, labels, strict=True)], path
    )


def write_page(name: str, data: object, path: Path) -> None:
    """From this folder's template and script of that name."""
    from plotly.offline import get_plotlyjs

    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
    folder = files("rollmesh.report")
    parts = {
        # With no < left in it, nothing that a model wrote can end the script element.
        "data": json.dumps(data).replace("<", "\\u003c"),
        "head": (folder / "head.html").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        "script": (folder / f"{name}.js").read_text(encoding="utf-8"),
    }
    template = (folder / f"{name}.html").read_text(encoding="utf-8")
    write_whole(path, re.sub(r"@(\w+)@", lambda match: parts[match[1]], template))


def _read_run(run: Path, name: str) -> dict[str, Any]:
    steps = list(read_log(run / "metrics.jsonl"))
    if not steps:
        raise InputError(f"{run} has no step in metrics.jsonl. Give the `output` folder of a run.")
    seconds = {
        key: math.fsum(step.get(f"{key}_seconds", 0) for step in steps)
        for key in ("generate", "train", "step")
    }
    total = seconds.pop("step")
    rest = total - sum(seconds.values())
    size = math.ceil(len(steps) / _POINTS)
    shown = {
        steps[round(index * (len(steps) - 1) / (_SAMPLED_STEPS - 1))]["step"]
        for index in range(_SAMPLED_STEPS)
    }
    recipe, plan = run / "recipe.yaml", run / "plan.json"
    return {
        "name": name,
        "steps": steps[-1]["step"],
        "recipe": recipe.read_text(encoding="utf-8") if recipe.is_file() else "",
        "metrics": [_average(steps[first : first + size]) for first in range(0, len(steps), size)],
        "evaluations": list(read_log(run / "eval.jsonl")),
        "step_seconds": total / len(steps),
        "predicted_seconds": json.loads(plan.read_bytes()).get("step_seconds")
        if plan.is_file()
        else None,
        "seconds": seconds | {"rewards, reference and waiting": max(0, rest)},
        "groups": _read_groups(run, shown),
    }


def _average(steps: Sequence[dict[str, Any]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for step in steps:
        for key, value in step.items():
            if value is not None:
                columns.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in columns.items()}


def _read_groups(run: Path, steps: set[int]) -> dict[int, list[dict[str, Any]]]:
    by_step: dict[int, dict[int, dict[str, Any]]] = {}
    for sample in read_log(run / "samples.jsonl"):
        if sample["step"] not in steps:
            continue
        groups = by_step.setdefault(sample["step"], {})
        if sample["row"] not in groups and len(groups) < _GROUPS_PER_STEP:
            groups[sample["row"]] = {
                "row": sample["row"],
                "prompt": _shorten(sample["prompt"]),
                "samples": [],
            }
        if sample["row"] in groups and sample["sample"] < _SAMPLES_PER_GROUP:
            entry = {key: sample[key] for key in ("finish", "reward", "advantage")}
            groups[sample["row"]]["samples"].append(
                entry | {"text": _shorten(sample["completion"])}
            )
    return {step: list(groups.values()) for step, groups in by_step.items()}


def _shorten(text: str) -> str:
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
