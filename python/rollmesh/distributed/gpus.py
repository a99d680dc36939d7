"""Tells GPUs apart by UUID, and deals them out to workers.

A GPU's number means something only within one process: under `srun --gpus-per-task=1`, every task
sees its own GPU as number 0.
"""

import os
from collections.abc import Sequence

import torch


def list_visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that this process sees, in the order of their numbers."""
    if not torch.cuda.is_available():
        return []
    # Before this, torch only estimates the count.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    listed = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return [
        # torch may give a MIG instance the UUID of the GPU that it is a part of.
        listed[index]
        if listed.get(index, "").startswith("MIG-")
        else f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        for index in range(torch.cuda.device_count())
    ]


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[str | None]:
    """For each worker, one of the GPUs that it sees, or None if it sees none.

    Every worker gets its own GPU if that is possible. Workers that see the same GPUs take them in
    turn, so neighbours share one only when there is no other.
    """
    assigned: list[str | None] = [None] * len(visible)
    holders: dict[str, int] = {}  # in this round, in which a GPU goes to one worker at most

    def take(worker: int, tried: set[str]) -> bool:
        # A free GPU comes first. Otherwise, one whose holder can move to another.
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
