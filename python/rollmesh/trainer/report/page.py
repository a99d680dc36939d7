"""Gathers runs' logs into one page, which needs no other file and no network."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.system import files, run_files
from rollmesh.system.json_lines import read_log
from rollmesh.trainer.ownership import ForeignFileError
from rollmesh.trainer.report.charts import arrange_metrics
from rollmesh.trainer.report.conversation import describe_conversation, has_conversation
from rollmesh.trainer.report.overview import describe_run
from rollmesh.trainer.report.stored_run import StoredRun
from rollmesh.trainer.sample_tables import Episode, pick_groups, to_cells

# These limits bound what the page shows of a long run. The logs keep everything.
_SAMPLED_STEPS = 20
_GROUPS_PER_STEP = 8
_SAMPLES_PER_GROUP = 32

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
    stored = [StoredRun(run, label) for run, label in zip(runs, labels, strict=True)]
    write_page("page", {"runs": list(map(_describe, stored)), **arrange_metrics(stored)}, path)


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


def _describe(run: StoredRun) -> dict[str, Any]:
    seconds = {activity: run.sum_seconds(activity) for activity in ("generate", "train")}
    rest = max(0, run.sum_seconds("step") - sum(seconds.values()))
    return {
        "name": run.name,
        "steps": run.steps_done,
        **describe_run(run),
        "seconds": seconds | {"rewards, reference and waiting": rest},
        "samples": [
            *_read_samples(run.path / run_files.SAMPLES, run.metrics, "{}"),
            *_read_samples(run.path / run_files.EVAL_SAMPLES, run.evaluations, "{}, held-out"),
        ],
        "recipe": run.recipe_text,
    }


def _read_samples(
    path: Path, entries: Sequence[Mapping[str, Any]], label: str
) -> Iterator[dict[str, Any]]:
    """Yields a few groups for each of a few steps, which are spaced evenly among `entries`."""
    if not entries:
        return
    shown = {
        entries[round(index * (len(entries) - 1) / (_SAMPLED_STEPS - 1))]["step"]
        for index in range(_SAMPLED_STEPS)
    }
    for step, samples in itertools.groupby(read_log(path), lambda sample: sample["step"]):
        if step in shown:
            groups = pick_groups(samples, _GROUPS_PER_STEP, _SAMPLES_PER_GROUP)
            yield {"step": label.format(step), "groups": list(map(_describe_group, groups))}


def _describe_group(group: Sequence[Episode]) -> dict[str, Any]:
    samples = list(map(_describe_sample, group))
    shared = {key: samples[0].get(key) for key in ("part", "prompt", "ground_truth")}
    return {
        "row": group[0][0]["row"],
        **shared,
        "samples": [{key: each[key] for key in each if key not in shared} for each in samples],
    }


def _describe_sample(episode: Episode) -> dict[str, Any]:
    cells: dict[str, Any] = to_cells(episode)
    if not all(map(has_conversation, episode)):
        return cells
    del cells["completion"]
    if "sequence" in episode[0]:  # an agent writes its own prompts, which are among the messages
        del cells["prompt"]
    return cells | {"messages": describe_conversation(episode)}
