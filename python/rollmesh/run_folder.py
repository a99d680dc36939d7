"""The files that a run leaves in `output`."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.job import Job
from rollmesh.json_lines import append_objects
from rollmesh.recipe_file import dump_recipe

# Of the whole folder. plan.json holds it.
FORMAT_VERSION = 1

_RESULTS = ("metrics.jsonl", "model")
_PRELIMINARIES = ("recipe.yaml", "plan.json", "samples.jsonl", "eval.jsonl", "model.partial")


class RunFolder:
    """A context manager: no other run can use the folder meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"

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

    def _claim(self) -> None:
        """Refuses a folder where something would be overwritten, unless that run took no step."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is using {self.path}. Choose another `output`."
            ) from None
        is_ours = (self.path / "plan.json").is_file()
        for name in _RESULTS if is_ours else _RESULTS + _PRELIMINARIES:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} already holds {name}. Choose another `output`, or move it away."
                )

    def start(self, job: Job) -> None:
        try:
            (self.path / "plan.json").write_text(json.dumps(_describe_plan(job), indent=2) + "\n")
            (self.path / "recipe.yaml").write_text(dump_recipe(job.recipe), encoding="utf-8")
            for name in ("samples.jsonl", "eval.jsonl"):
                (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"{error.filename}: {error.strerror}. Choose another `output`."
            ) from None

    def add_step(self, job: Job, record: core.Record, metrics: Mapping[str, float]) -> None:
        append_objects(self.path / "samples.jsonl", _describe_samples(job, record))
        append_objects(self.path / "metrics.jsonl", [metrics])

    def add_evaluation(self, step: int, result: Mapping[str, float]) -> None:
        append_objects(self.path / "eval.jsonl", [{"step": step, **result}])

    def save_model(self, job: Job, policy: core.Decoder) -> None:
        """`model/` appears whole or not at all."""
        partial = self.path / "model.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        job.pretrained.save(policy, job.recipe.save_dtype, partial)
        job.tokenizer.save(partial)
        partial.rename(self.model)


def _describe_plan(job: Job) -> dict[str, object]:
    placement = {}
    for name, call in job.plan.calls.items():
        entry = {"workers": call.mesh, "micro_batch_tokens": call.layout.micro_batch_tokens}
        if name == "generate":
            entry["cache_tokens"] = call.layout.cache_tokens
        if name == "train":
            entry["recompute"] = call.layout.recompute
        placement[name] = entry
    return {
        "format_version": FORMAT_VERSION,
        "device": job.kernels.device.type,
        "kernels": job.kernels.name,
        "dtype": job.dtype,
        "peak_memory_gib": job.plan.peak_bytes / 2**30,
        "search_seconds": job.search_seconds,
        "placement": placement,
    }


def _describe_samples(job: Job, record: core.Record) -> Iterator[dict[str, object]]:
    for group in record.groups:
        for index, sample in enumerate(group.samples):
            yield {
                "step": record.step,
                "row": group.prompt.row,
                "sample": index,
                "prompt_ids": group.prompt.tokens,
                "completion_ids": sample.tokens,
                "logprobs": sample.log_probs,
                "completion": job.tokenizer.decode(sample.tokens),
                "finish": sample.finish.name,
                "reward": sample.reward,
                "advantage": sample.advantage,
            }
