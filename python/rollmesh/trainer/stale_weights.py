"""Saves and restores the older weights that the sampler holds under `max_staleness`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from rollmesh._engine import core
from rollmesh.errors import RewardError
from rollmesh.models.tensor_files import open_tensors, save_tensors
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.signals import StopRequested

_STEM = "sampler"


def save(sampler: core.WeightReplica, folder: Path) -> None:
    save_tensors(sampler.weights(), torch.float32, folder, _STEM, sampler.group)


def load(sampler: core.WeightReplica, folder: Path, version: int) -> None:
    sampler.load(open_tensors(folder.glob(f"{_STEM}*.safetensors")), version)


def carry_over(
    sampler: core.WeightReplica, owned: OwnedFiles, move: Callable[[], core.WeightReplica]
) -> bool:
    """Gives the sampler's stale weights to the one that `move` replaces it with.

    Returns False, without moving, if the weights cannot be written.
    """
    version = sampler.version
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(owned.scratch())
            save(sampler, folder)
        except OSError:
            return False
        load(move(), folder, version)
    return True


@contextlib.contextmanager
def preserved(sampler: core.WeightReplica | None, owned: OwnedFiles) -> Iterator[None]:
    """Keeps the sampler's stale weights on disk while an evaluation gives it the newest ones, and
    restores them afterwards."""
    if sampler is None or (version := sampler.version) < 0:  # the sampler has no weights yet
        yield
        return
    with owned.scratch() as folder:
        save(sampler, folder)
        try:
            yield
        except (StopRequested, RewardError):  # the run is about to be saved
            load(sampler, folder, version)
            raise
        load(sampler, folder, version)
