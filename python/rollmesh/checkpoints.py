"""The state that a run resumes from: each model that trains, with its optimiser's moments."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rollmesh import files
from rollmesh.errors import InputError
from rollmesh.learner import Learner, damaged

FORMAT_VERSION = 1

_Count = Annotated[int, Field(ge=0, lt=2**62)]


class _Stamp(BaseModel):
    format_version: int


@dataclasses.dataclass(frozen=True)
class State:
    step: _Count
    updates: _Count
    data_fingerprint: str
    log_bytes: dict[str, _Count]
    critic_updates: _Count = 0
    # Those that `batch.resample` has added. The order of rows and the sampling noise follow from
    # the sum of these and the steps.
    extra_batches: _Count = 0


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
        text = (checkpoint / "state.json").read_bytes()
        version = _Stamp.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format {version}, but this Rollmesh reads {FORMAT_VERSION}. "
                "Upgrade it."
            )
        return TypeAdapter(State).validate_json(text, strict=True)
    except OSError as error:
        raise damaged(checkpoint, f"state.json: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(
            checkpoint, ": ".join(map(str, ["state.json", *first["loc"], first["msg"]]))
        ) from None
