"""Reads what the report needs from a run's folder, which may be old, edited or still in use."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel

from rollmesh.config.training import BatchConfig, EvalConfig
from rollmesh.errors import InputError, secrets
from rollmesh.system import run_files
from rollmesh.system.json_lines import read_log
from rollmesh.system.metric_text import find_main_metric

_UNREADABLE = (OSError, ValueError, RecursionError, yaml.YAMLError)
_Model = TypeVar("_Model", bound=BaseModel)


class _Optimizer(BaseModel):
    max_updates: int | None = None


class _Recipe(BaseModel):
    model: str = ""
    algorithm: str = ""
    steps: int | None = None
    epochs: float | None = None
    batch: BatchConfig = BatchConfig()
    optimizer: _Optimizer = _Optimizer()
    eval: EvalConfig = EvalConfig()


class _Plan(BaseModel):
    step_seconds: float | None = None
    dtype: str = "bfloat16"
    is_exact: bool = False


class _Record(BaseModel):
    model: tuple[int, str] | None = None
    final_step: int | None = None


class _Manifest(BaseModel):
    run: _Record = _Record()


class StoredRun:
    """Only metrics.jsonl must exist. In the logs, a number that was not finite is NaN again."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.metrics = _read_numbers(path / run_files.METRICS)
        if not self.metrics:
            raise InputError(
                f"{path} has no step in metrics.jsonl. Give the `output` folder of a run."
            )
        self.evaluations = _read_numbers(path / run_files.EVALUATIONS)
        self.recipe_text = _read_recipe(path / run_files.RECIPE)
        self.recipe = _validate(_Recipe, yaml.safe_load(self.recipe_text))
        self.plan = _validate(_Plan, _read_json(path / run_files.PLAN))
        record = _validate(_Manifest, _read_json(path / run_files.MANIFEST)).run
        self.model_step = record.model[0] if record.model else None
        self.final_step = record.final_step

    @property
    def steps_done(self) -> int:
        return int(self.metrics[-1]["step"])

    @property
    def steps_planned(self) -> int | None:
        # A step that resamples takes several batches, so the least progress gives one batch's.
        shares: list[float] = [
            entry["epoch"] / entry["step"] for entry in self.metrics if entry.get("epoch")
        ]
        recipe, steps = self.recipe, self.recipe.steps
        if not steps and recipe.epochs and shares:
            steps = math.ceil(recipe.epochs * round(1 / min(shares)))
        if steps and (updates := recipe.optimizer.max_updates):
            return min(steps, math.ceil(updates / recipe.batch.updates_per_step))
        return steps

    @property
    def main_metric(self) -> str:
        return find_main_metric(self.metrics[-1])

    def sum_seconds(self, activity: str) -> float:
        return math.fsum(entry.get(f"{activity}_seconds", 0) for entry in self.metrics)


def _read_numbers(path: Path) -> list[dict[str, Any]]:
    return [
        {
            key: math.nan if value is None else value
            for key, value in entry.items()
            if value is not None or not key.endswith("_interval")
        }
        for entry in read_log(path)
    ]


def _read_recipe(path: Path) -> str:
    """Returns the recipe without secrets. A run of format 1 stored them, and a user may have added
    one to the file."""
    with contextlib.suppress(*_UNREADABLE):
        tree = secrets.redact(yaml.safe_load(path.read_bytes()))
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return ""


def _read_json(path: Path) -> object:
    with contextlib.suppress(*_UNREADABLE):
        return json.loads(path.read_bytes())
    return None


def _validate(model: type[_Model], tree: object) -> _Model:
    with contextlib.suppress(ValueError):
        return model.model_validate(tree)
    return model()
