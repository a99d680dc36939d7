"""Saves, verifies and prunes checkpoints, which hold each trained model and its optimiser state."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rollmesh._engine import core
from rollmesh.errors import InputError
from rollmesh.models.tensor_files import checksum_on_workers
from rollmesh.system import files, run_files
from rollmesh.system.run_files import CHECKPOINT_STATE, list_checkpoints, name_checkpoint
from rollmesh.trainer.ownership import OwnedFiles

FORMAT_VERSION = 2

_Count = Annotated[int, Field(ge=0, lt=2**62)]


class _CheckpointHeader(BaseModel):
    format_version: int
    # Format 1 has neither of these fields.
    run: str = ""
    files: dict[str, str] = {}  # each file's checksum


@dataclasses.dataclass(frozen=True)
class CheckpointState:
    step: _Count
    updates: _Count
    data_fingerprint: str
    critic_updates: _Count = 0
    # The number of batches that `batch.resample` has added. With `step`, it gives the next batch's
    # number, which determines that batch's rows and sampling noise.
    extra_batches: _Count = 0
    # With `max_staleness`, the version of the older weights that sample the next batch.
    sampler_updates: _Count | None = None
    # The row numbers of each later batch that an agent's slow episodes have changed.
    swapped_rows: dict[int, list[_Count]] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION


class Checkpoint(NamedTuple):
    path: Path
    state: CheckpointState


class _DamageError(Exception):
    """A checkpoint is damaged. The message names the file and what is wrong with it."""


def find_checkpoint(run: Path, step: int) -> Path:
    """Returns the folder that the checkpoint of `step` has, if the run has one."""
    return run / name_checkpoint(step)


class CheckpointManager:
    def __init__(self, owned: OwnedFiles) -> None:
        self._owned = owned
        self._damaged: list[str] = []

    def path(self, step: int) -> Path:
        return find_checkpoint(self._owned.folder, step)

    def exist(self) -> bool:
        return bool(self._list_own() or list_checkpoints(self._owned.folder))

    def find_newest(self, pool: core.WorkerPool, warn: Callable[[str], None]) -> Checkpoint | None:
        """Returns the newest intact checkpoint, or None if there is none. Raises if all are
        damaged. The workers of `pool` verify the files that they can reach."""
        folder, faults = self._owned.folder, []
        own = [folder / name for name in self._list_own()]
        # A checkpoint that the user has restored from a backup is read, but never deleted.
        for path in sorted({*own, *list_checkpoints(folder)}, reverse=True):
            try:
                state = _read_state(path, self._owned.id, pool, is_own=path in own)
            except _DamageError as error:
                faults.append(f"{path} is damaged ({error}).")
                if path in own:
                    self._damaged.append(f"{run_files.CHECKPOINTS}/{path.name}")
                continue
            for fault in faults:
                warn(f"{fault} The run goes on from step {state.step}.")
            return Checkpoint(path, state)
        if faults:
            raise InputError(
                f"{' '.join(faults)} There is no earlier checkpoint. Put it back from a backup, or "
                "choose another `output`."
            )
        return None

    def set_damaged_aside(self) -> list[Path]:
        """Renames the damaged checkpoints that `find_newest` skipped, and returns their new
        paths."""
        return [self._owned.set_aside(name, "damaged") for name in self._damaged]

    def save(self, state: CheckpointState, fill: Callable[[Path], None]) -> None:
        """Writes a checkpoint atomically: `fill` writes its files in a staging folder."""
        with self._owned.write_folder(name_checkpoint(state.step)) as folder:
            fill(folder)
            checksums = {name: files.checksum(folder / name) for name in files.list_files(folder)}
            header = _CheckpointHeader(
                format_version=FORMAT_VERSION, run=self._owned.id, files=checksums
            )
            content = {**dataclasses.asdict(state), **header.model_dump()}
            (folder / CHECKPOINT_STATE).write_text(files.seal(content))

    def list_steps(self) -> list[int]:
        steps = (run_files.read_step(Path(name)) for name in self._list_own())
        return [step for step in steps if step is not None]

    def read(self, step: int, pool: core.WorkerPool) -> Checkpoint:
        """Verifies one of the run's own checkpoints."""
        path = self.path(step)
        try:
            return Checkpoint(path, _read_state(path, self._owned.id, pool, is_own=True))
        except _DamageError as error:
            raise InputError(
                f"{path} is damaged ({error}). Put it back from a backup, or remove it."
            ) from None

    def prune(self, keep: int, *kept_steps: int | None) -> None:
        """Deletes all but the newest `keep` checkpoints and those of `kept_steps`."""
        for step in self.list_steps()[:-keep]:
            if step not in kept_steps:
                self.discard(step)

    def discard(self, step: int) -> None:
        self._owned.remove_folder(name_checkpoint(step))

    def _list_own(self) -> list[str]:
        """Returns the run's own checkpoints that still have at least one file."""
        names = (
            name
            for name in self._owned.listed(run_files.CHECKPOINTS)
            if (self._owned.folder / name).exists()
        )
        return sorted({"/".join(name.split("/")[:2]) for name in names})


def _read_state(
    checkpoint: Path, run: str, pool: core.WorkerPool, *, is_own: bool
) -> CheckpointState:
    try:
        text = (checkpoint / CHECKPOINT_STATE).read_bytes()
        header = _CheckpointHeader.model_validate_json(text)
        if header.format_version > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format {header.format_version}, but this Rollmesh reads "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        state = TypeAdapter(CheckpointState).validate_json(text, strict=True)
    except OSError as error:
        raise _DamageError(f"{CHECKPOINT_STATE}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise _DamageError(
            ": ".join(map(str, [CHECKPOINT_STATE, *first["loc"], first["msg"]]))
        ) from None
    if (header.format_version != 1 or header.run) and not files.is_sealed(json.loads(text)):
        raise _DamageError(f"{CHECKPOINT_STATE} does not match its checksum")
    if header.run != run and (header.run or not is_own):
        raise InputError(
            f"{checkpoint} is a checkpoint of another run. Move it away, or choose another "
            "`output`."
        )
    if checkpoint.name != Path(name_checkpoint(state.step)).name:
        raise _DamageError(f"{CHECKPOINT_STATE} is that of step {state.step}")
    checksum_on_workers(pool, (checkpoint / name for name in header.files))
    for name, checksum in header.files.items():
        try:
            if files.checksum(checkpoint / name) != checksum:
                raise _DamageError(f"{name} does not match its checksum")
        except OSError as error:
            raise _DamageError(f"{name}: {error.strerror}") from None
    return state
