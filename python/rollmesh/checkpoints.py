"""The state that a run resumes from: a model folder, with the optimiser's moments beside it."""

import contextlib
import dataclasses
import json
from pathlib import Path

import torch

from rollmesh import files
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.job import Job
from rollmesh.tensor_files import open_tensors, save_tensors

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class State:
    step: int  # the order of rows and the sampling noise follow from it
    updates: int
    data_fingerprint: str
    log_bytes: dict[str, int]


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def newest(self) -> Path | None:
        return max(self._all(), default=None)

    def save(self, state: State, job: Job, policy: core.HostedModel) -> None:
        """Older ones go only once this one is whole and on the disk."""
        files.remove_leftovers(self._folder)
        with files.whole_folder(self._folder / f"step-{state.step:08}") as folder:
            job.save_model(policy, "float32", folder)
            save_tensors(policy.moments(), torch.float32, folder, "optimizer")
            content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(state)}
            (folder / "state.json").write_text(json.dumps(content, indent=2) + "\n")
        self.prune(job.recipe.checkpoint.keep)

    def prune(self, keep: int) -> None:
        for old in self._all()[:-keep]:
            files.remove_folder(old)
        files.remove_leftovers(self._folder)

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob(f"step-{'[0-9]' * 8}"))


def _damaged(checkpoint: Path, fault: object) -> InputError:
    return InputError(
        f"{checkpoint} is damaged ({fault}). Remove it, to resume from the one before."
    )


def read_state(checkpoint: Path) -> State:
    try:
        content = dict(json.loads((checkpoint / "state.json").read_bytes()))
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format {version}, but this Rollmesh reads {FORMAT_VERSION}. "
                "Upgrade it."
            )
        return State(**content)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise _damaged(checkpoint, f"state.json: {error}") from None


def restore_optimizer(checkpoint: Path, policy: core.HostedModel) -> None:
    with contextlib.ExitStack() as stack:
        homes = {}
        for path in checkpoint.glob("optimizer*.safetensors"):
            try:
                file = stack.enter_context(open_tensors(path))
            except InputError:
                raise _damaged(checkpoint, path.name) from None
            homes.update(dict.fromkeys(file.keys(), file))
        for name, shape in policy.moments().shapes.items():
            if name not in homes or homes[name].get_slice(name).get_shape() != shape:
                raise _damaged(checkpoint, f"it lacks {name}")
        policy.load_moments(lambda name: homes[name].get_tensor(name))
