"""Identifies GPUs by UUID, and assigns them to workers.

A GPU's index is meaningful only within one process: under `srun --gpus-per-task=1`, every task sees
its own GPU as index 0.
"""

import os
from collections.abc import Sequence

import torch


def list_visible_gpus() -> list[str]:
    """Returns the UUIDs of the GPUs that this process sees, in the order of their indices."""
    if not torch.cuda.is_available():
        return []
    # Until CUDA is initialised, torch's device count is only an estimate.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    listed = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return [
        # For a MIG instance, torch may report the parent GPU's UUID, so use the variable's entry.
        listed[index]
        if listed.get(index, "").startswith("MIG-")
        else f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        for index in range(torch.cuda.device_count())
    ]


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[str | None]:
    """Assigns each worker one of the GPUs that it sees, or None if it sees none.

    This is a bipartite matching, so every worker gets its own GPU if that is possible. Workers left
    over are matched in further rounds, so adjacent ranks share a GPU only as a last resort.
    """
    assigned: list[str | None] = [None] * len(visible)
    holders: dict[str, int] = {}  # the worker that each GPU is matched to in this round

    def take(worker: int, tried: set[str]) -> bool:
        # Prefer a free GPU. Otherwise take one whose holder can move to another GPU.
        for gpu in sorted(visible[worker], key=holders.__contains__):
            if gpu not in tried:
                tried.add(gpu)
                if gpu not in holders or take(holders[gpu], tried):
                    holders[gpu], assigned[worker] = worker, gpu
                    return True
        return False

    waiting = [worker for worker, gpus in enumerate(visible) if gpus]
    while waiting:
        holders.clear()
        waiting = [worker for worker in waiting if not take(worker, set())]
    return assigned
