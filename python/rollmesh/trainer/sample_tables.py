"""Picks a few of a step's samples, and lays them out for the loggers and the report."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from rollmesh.errors import printable

_MAX_CHARACTERS = 4000
_GAP = "\n[...]\n"

# A line of samples.jsonl or eval_samples.jsonl.
LoggedSample = Mapping[str, Any]
Cells = dict[str, str | float | None]


def pick_groups(
    samples: Iterable[LoggedSample], groups: int, samples_per_group: int
) -> list[list[LoggedSample]]:
    """Returns the first samples of the first groups. Held-out parts take turns to give a group."""
    by_part: dict[object, dict[int, list[LoggedSample]]] = {}
    for sample in samples:
        rows = by_part.setdefault(str(sample.get("part")), {})
        if sample["row"] in rows or len(rows) < groups:
            group = rows.setdefault(sample["row"], [])
            if len(group) < samples_per_group:
                group.append(sample)
    turns = itertools.zip_longest(*(rows.values() for rows in by_part.values()))
    return [group for turn in turns for group in turn if group][:groups]


def to_cells(sample: LoggedSample) -> Cells:
    """Returns what people read of a sample, by column. Long text loses its middle."""
    texts = ("part", "prompt", "completion", "ground_truth", "finish")
    cells: Cells = {key: _to_text(sample[key]) for key in texts if sample.get(key) is not None}
    cells["reward"] = sample.get("reward")
    if isinstance(rewards := sample.get("rewards"), Mapping):  # `log_extra` may have used the name
        cells |= {f"reward/{name}": value for name, value in rewards.items()}
    return cells | {"advantage": sample.get("advantage")}


def shorten(value: object) -> object:
    """Returns the value, or its text without the middle if that is long."""
    if len(text := _write(value)) <= _MAX_CHARACTERS:
        return value
    half = (_MAX_CHARACTERS - len(_GAP)) // 2
    return f"{text[:half]}{_GAP}{text[-half:]}"


def _write(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _to_text(value: object) -> str:
    return printable(_write(shorten(value)).replace("\r\n", "\n"))
