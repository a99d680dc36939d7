"""Finds the device, and how much of its memory this process may use."""

import os
from pathlib import Path

import psutil
import torch

from rollmesh.errors import InputError

# A container's limit, which /proc/meminfo does not show: cgroup v2, then v1.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_single_process() -> None:
    for variable in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        if os.environ.get(variable, "1") != "1":
            raise InputError(
                f"{variable} is {os.environ[variable]}, but Rollmesh runs on one worker, and each "
                "process would repeat the whole run. Start one process."
            )


def find_device(name: str) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise InputError("`device` is cuda, but torch finds no GPU. Use `device: cpu` or `auto`.")
    return torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """GPUs before Ampere only emulate it."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier run in this process left
        return torch.cuda.mem_get_info(device)[0]
    limits = [path.read_text().strip() for path in map(Path, _LIMIT_FILES) if path.is_file()]
    used = psutil.Process().memory_info().rss
    rooms = [int(limit) - used for limit in limits if limit.isdigit()]
    return max(0, min([psutil.virtual_memory().available, *rooms]))
