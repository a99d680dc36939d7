"""The state that a run resumes from: each model that trains, with its optimiser's moments."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from rollmesh import files
from rollmesh.errors import InputError
from rollmesh.learner import Learner, damaged

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class State:
    step: int
    updates: int
    data_fingerprint: str
    log_bytes: dict[str, int]
    critic_updates: int = 0
    # Those that `batch.resample` has added. The order of rows and the sampling noise follow from
    # the sum of these and the steps.
    extra_batches: int = 0


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def newest(self) -> Path | None:
        return max(self._all(), default=None)

    def save(self, state: State, learners: Mapping[str, Learner], keep: int) -> None:
        """A learner's key is its folder. Older checkpoints go once this one is on the disk."""
        files.remove_leftovers(self._folder)
        with files.whole_folder(self._folder / f"step-{state.step:08}") as folder:
            for name, learner in learners.items():
                (folder / name).mkdir(exist_ok=True)
                learner.save_state(folder / name)
            content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(state)}
            (folder / "state.json").write_text(json.dumps(content, indent=2) + "\n")
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for old in self._all()[:-keep]:
            files.remove_folder(old)
        files.remove_leftovers(self._folder)

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob(f"step-{'[0-9]' * 8}"))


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
        raise damaged(checkpoint, f"state.json: {error}") from None
