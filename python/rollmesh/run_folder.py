"""The files that a run leaves in `output`, and whether another may go on from them."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from rollmesh import files
from rollmesh.checkpoints import Checkpoints
from rollmesh.errors import InputError
from rollmesh.job import Job
from rollmesh.json_lines import append_objects, read_log, to_json
from rollmesh.planning.description import describe_plan
from rollmesh.recipe import Placement, Recipe
from rollmesh.recipe_file import dump_recipe, load_recipe

# Of the whole folder but for its checkpoints. plan.json holds it.
FORMAT_VERSION = 1

_STEP_LOGS = ("samples.jsonl", "metrics.jsonl")
_OUR_NAMES = (
    *_STEP_LOGS,
    "eval.jsonl",
    "recipe.yaml",
    "reference.jsonl",
    "model",
    "adapter",
    "checkpoints",
    "report.html",
    "trace.json",
)
_FREE_ON_RESUME = (
    "steps", "epochs", "output", "workers", "launcher", "cluster", "placement",
    "reward_processes", "checkpoint", "eval.every", "loggers", "trace", "save_dtype", "stream",
    "environment.timeout", "plan", "memory_gib",
)  # fmt: skip

_PLANNED_BY = ("placement", "plan", "memory_gib", "stream")
_PATHS = ("model", "data.train", "data.eval", "reward", "tools", "environment.function")


class RunFolder:
    """A context manager: no other run can use the folder meanwhile."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = recipe.output
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = Checkpoints(self.path)
        self._recipe = recipe

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another `output`.") from None
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()  # if the run was refused before it wrote anything
        os.close(self._lock)

    def describe(self, job: Job) -> None:
        plan = {"format_version": FORMAT_VERSION, **describe_plan(job)}
        try:
            files.write_whole(self.path / "plan.json", json.dumps(plan, indent=2) + "\n")
        except PermissionError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another `output`.") from None
        files.write_whole(self.path / "recipe.yaml", dump_recipe(self._recipe))

    def find_placement(self, workers: int) -> Placement | None:
        """That of the run to resume, unless the user has asked for another. Speeds that were
        measured anew could lead to another plan, and so to other bits."""
        if self.checkpoints.newest() is None:
            return None
        earlier, now = load_recipe(self.path / "recipe.yaml"), self._recipe
        if any(getattr(earlier, key) != getattr(now, key) for key in _PLANNED_BY):
            return None
        with contextlib.suppress(KeyError, ValueError):
            plan = json.loads((self.path / "plan.json").read_bytes())
            if plan["workers"] == workers:
                return Placement.model_validate(plan["placement"])
        return None

    def rewind(self, step: int, log_bytes: Mapping[str, int]) -> None:
        """Cuts the logs back to `step`, so that each step appears once."""
        for name, size in log_bytes.items():
            if not (self.path / name).is_file() or (self.path / name).stat().st_size < size:
                raise InputError(
                    f"{self.path / name} has lost lines since step {step}. Put it back, or "
                    "choose another `output`."
                )
        for name in _STEP_LOGS:
            with (self.path / name).open("ab") as log:
                log.truncate(log_bytes.get(name, 0))
        if evaluations := self.evaluations():
            kept = [f"{to_json(entry)}\n" for at, entry in evaluations.items() if 0 < step >= at]
            files.write_whole(self.path / "eval.jsonl", "".join(kept))
        else:
            (self.path / "eval.jsonl").unlink(missing_ok=True)
        files.remove_leftovers(self.path)

    def add_step(
        self, samples: Iterable[Mapping[str, object]], metrics: Mapping[str, float]
    ) -> None:
        append_objects(self.path / "samples.jsonl", samples)
        append_objects(self.path / "metrics.jsonl", [metrics])

    def add_evaluation(self, step: int, result: Mapping[str, object]) -> None:
        append_objects(self.path / "eval.jsonl", [{"step": step, **result}])

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {entry["step"]: entry for entry in read_log(self.path / "eval.jsonl")}

    def sync_logs(self) -> dict[str, int]:
        """Puts them on the disk, and returns their sizes."""
        for name in _STEP_LOGS:
            files.sync(self.path / name)
        return {name: (self.path / name).stat().st_size for name in _STEP_LOGS}

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is using {self.path}. Choose another `output`."
            ) from None
        has_checkpoint = self.checkpoints.newest() is not None
        in_the_way: tuple[str, ...] = _OUR_NAMES
        if (self.path / "plan.json").is_file():
            in_the_way = () if has_checkpoint else ("model",)
        for name in in_the_way:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} already holds {name}, and no run to resume. Choose another "
                    "`output`, or move it away."
                )
        logs = (read_log(self.path / name) for name in ("metrics.jsonl", "reference.jsonl"))
        if has_checkpoint or any(next(log, None) for log in logs):
            self._check_same_recipe()

    def _check_same_recipe(self) -> None:
        earlier = load_recipe(self.path / "recipe.yaml")
        before, now = _fixed_settings(earlier), _fixed_settings(self._recipe)
        # A path may also have moved together with the folder.
        moved = (
            _fixed_settings(earlier, relative=True).items()
            & _fixed_settings(self._recipe, relative=True).items()
        )
        same = {key for key, _ in moved} | {key for key in now if before.get(key) == now[key]}
        if not earlier.data.eval:
            same |= {key for key in now if "eval" in key}
        changes = [
            f"`{key}` was {before.get(key, 'something else')} and is now {now[key]}"
            for key in now
            if key not in same
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run to resume, but {'; '.join(changes)}. Undo that, or "
                "choose another `output`."
            )


def _fixed_settings(recipe: Recipe, *, relative: bool = False) -> dict[str, str]:
    """What a resumed run must keep, as text. Paths are absolute, or relative to `output`."""
    tree = recipe.model_dump(
        mode="json", exclude={key: {"__all__": {"timeout"}} for key in ("reward", "tools")}
    )
    settings = {key: json.dumps(value) for key, value in _leaves(tree)}
    for key in settings.keys() & _PATHS if relative else ():
        settings[key] = re.sub(
            r'(?<=")/[^"]*', lambda path: os.path.relpath(path[0], recipe.output), settings[key]
        )
    return settings


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if prefix + name in _FREE_ON_RESUME:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
