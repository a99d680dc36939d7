"""Gathers runs' logs into one page, which needs no other file and no network."""

import contextlib
import json
import math
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from rollmesh.errors import InputError, secrets
from rollmesh.system import files
from rollmesh.system.json_lines import read_log
from rollmesh.trainer import run_files
from rollmesh.trainer.ownership import ForeignFileError

# These limits bound what the page shows of a long run. The logs keep everything.
_POINTS = 400
_SAMPLED_STEPS = 20
_GROUPS_PER_STEP = 8
_SAMPLES_PER_GROUP = 32
_CHARACTERS = 4000

# A page may be written anywhere, so no manifest lists it. Its first line holds the checksum of the
# rest.
_SEAL = "<!-- Rollmesh replaces this page only while it has the checksum {} -->\n"
# This matches a page from a run of format 1, which has no checksum line.
_UNSEALED = re.compile(
    rb"<!doctype html>.{0,1000}<title>Rollmesh (report|plan)</title>"
    rb".*</script>\n</body>\n</html>\n",
    re.DOTALL,
)
_MAX_PAGE_BYTES = 2**28


def write_report(runs: Sequence[Path], path: Path) -> None:
    names = [run.resolve().name for run in runs]
    labels = names if len(set(names)) == len(names) else map(str, runs)
    write_page(
        "page", [_read_run(run, label) for run, label in zip(runs, labels, strict=True)], path
    )


def write_page(name: str, data: object, path: Path) -> None:
    """Writes a page from the template `name`.html and the script `name`.js, with `data`
    embedded."""
    from plotly.offline import get_plotlyjs

    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
    check_page_path(path, "Move it away, or name another file.")
    folder = resources.files("rollmesh.trainer.report")
    parts = {
        # Escaping every < prevents a model's text from closing the script element.
        "data": json.dumps(data).replace("<", "\\u003c"),
        "head": (folder / "head.html").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        "script": (folder / f"{name}.js").read_text(encoding="utf-8"),
    }
    template = (folder / f"{name}.html").read_text(encoding="utf-8")
    page = re.sub(r"@(\w+)@", lambda match: parts[match[1]], template).encode()
    files.write_whole(path.resolve(), _seal(page))


def check_page_path(path: Path, remedy: str) -> None:
    """Raises if the path holds anything but an unedited page that Rollmesh wrote."""
    if not os.path.lexists(path):
        return
    if path.is_file() and path.stat().st_size < _MAX_PAGE_BYTES:
        content = path.read_bytes()
        if content == _seal(content.partition(b"\n")[2]) or _UNSEALED.fullmatch(content):
            return
    raise ForeignFileError(
        f"{path} is not a page as Rollmesh wrote it, so it is not replaced. {remedy}"
    )


def _seal(page: bytes) -> bytes:
    return _SEAL.format(files.Hash(page).hexdigest()).encode() + page


def _read_recipe(path: Path) -> str:
    """Returns the recipe without secrets. A run of format 1 stored them, and a user may have added
    one to the file."""
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        tree = secrets.redact(yaml.safe_load(path.read_bytes()))
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return ""


def _read_forecast(path: Path) -> float | None:
    with contextlib.suppress(OSError, ValueError, RecursionError, TypeError, KeyError):
        return float(json.loads(path.read_bytes())["step_seconds"])
    return None


def _read_run(run: Path, name: str) -> dict[str, Any]:
    steps = list(read_log(run / run_files.METRICS))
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
    return {
        "name": name,
        "steps": steps[-1]["step"],
        "recipe": _read_recipe(run / run_files.RECIPE),
        "metrics": [_average(steps[first : first + size]) for first in range(0, len(steps), size)],
        "evaluations": list(read_log(run / run_files.EVALUATIONS)),
        "step_seconds": total / len(steps),
        "predicted_seconds": _read_forecast(run / run_files.PLAN),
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
    for sample in read_log(run / run_files.SAMPLES):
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
