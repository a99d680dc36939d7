"""Divides a host's cores, GPUs and memory among the workers that run on it."""

import dataclasses
import math
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from rollmesh._engine import core
from rollmesh.distributed.gpus import assign_gpus, list_visible_gpus
from rollmesh.errors import InputError

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


@dataclasses.dataclass(frozen=True)
class ResourceShare:
    """A worker's share of a resource: it is number `index` of `count` workers that share it."""

    index: int = 0
    count: int = 1


@dataclasses.dataclass(frozen=True)
class WorkerResources:
    cores: ResourceShare = ResourceShare()
    memory: ResourceShare = ResourceShare()
    gpu: int = 0  # the GPU's index in this process
    gpu_workers: tuple[int, ...] = (0,)  # the slots of all workers on that GPU, including this one
    may_share_gpu: bool = False


def describe_resources(*, uses_gpus: bool) -> dict[str, str]:
    """Lists the cores and GPUs that this process may use, to publish to the other workers.

    Slurm or Ray may already have restricted each worker to its own.
    """
    return {
        "cores": f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}",
        "gpus": " ".join(list_visible_gpus()) if uses_gpus else "",
    }


def find_gpus(membership: core.Membership) -> list[str | None]:
    """Returns the UUID of each slot's GPU. Every process of the job computes the same list."""
    members = membership.members
    # `members` also has the controller, which takes no GPU.
    return assign_gpus([members[slot].metadata["gpus"].split() for slot in range(len(members) - 1)])


def find_resources(membership: core.Membership, slot_stages: Sequence[int]) -> WorkerResources:
    """Returns this worker's share of its host.

    In a server, `slot_stages` gives each slot's stage. The replicas of one stage split the cores,
    but different stages overlap, so a single request can use every core in each stage.
    """
    members, slot = membership.members, membership.original_rank
    me = members[slot]

    def find_share(kind: str) -> ResourceShare:
        sharers = [
            rank
            for rank, member in sorted(members.items())
            if rank != core.CONTROLLER
            and (member.address, member.metadata.get(kind)) == (me.address, me.metadata.get(kind))
            and (kind != "cores" or not slot_stages or slot_stages[rank] == slot_stages[slot])
        ]
        return ResourceShare(sharers.index(slot), len(sharers))

    resources = WorkerResources(
        find_share("cores"), find_share("memory"), may_share_gpu=bool(slot_stages)
    )
    gpus = find_gpus(membership)
    if (own := gpus[slot]) is None:
        return resources
    return dataclasses.replace(
        resources,
        gpu=me.metadata["gpus"].split().index(own),
        gpu_workers=tuple(other for other, gpu in enumerate(gpus) if gpu == own),
    )


def pin_to_cores(resources: WorkerResources) -> list[int]:
    """Pins this process to its share of the physical cores, and returns the logical CPU ids.

    If there are more workers than cores, several share a core.
    """
    by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    cores = list(by_core.values())
    index, count = resources.cores.index, resources.cores.count
    first = index * len(cores) // count
    mine = cores[first : max(first + 1, (index + 1) * len(cores) // count)]
    cpus = [cpu for each in mine for cpu in each]
    os.sched_setaffinity(0, cpus)
    choose_threads(len(mine), count)
    return cpus


def choose_threads(cores: int, workers: int = 1) -> None:
    """Runs a thread on each of `cores`, or fewer if the `workers` share a smaller CPU quota.

    Threads beyond the quota would use it up early in each period, and then all be stopped.
    """
    # torchrun sets OMP_NUM_THREADS to 1 by default, so under it a 1 is not the user's choice.
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen and not (chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        return
    torch.set_num_threads(min([cores, *(math.ceil(cpus / workers) for cpus in _read_cpu_quotas())]))


def take_device(name: str, resources: WorkerResources) -> torch.device:
    if name == "cpu" or not torch.cuda.is_available():
        if name == "cuda":
            raise InputError(
                "`device` is cuda, but torch finds no GPU. Use `device: cpu` or `auto`."
            )
        return torch.device("cpu")
    if len(resources.gpu_workers) > 1 and not resources.may_share_gpu:
        first, second, *_ = resources.gpu_workers
        raise InputError(
            f"workers {first} and {second} would share a GPU, but each needs its own. Lower "
            "`workers` and the `dp`, `tp` and `pp` in `placement`, give the job more GPUs, or set "
            "`device: cpu`."
        )
    device = torch.device("cuda", resources.gpu)
    torch.cuda.set_device(device)
    # cuDNN would round the inputs of float32 convolutions, such as a vision tower's first, to TF32.
    torch.backends.cudnn.allow_tf32 = False
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether to allow bfloat16 on the device. GPUs before Ampere only emulate it."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def free_bytes(device: torch.device, resources: WorkerResources) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # release what an earlier run in this process has cached
        return torch.cuda.mem_get_info(device)[0] // len(resources.gpu_workers)
    return free_host_bytes(resources)


def free_host_bytes(resources: WorkerResources) -> int:
    """Returns this worker's share of free host memory, within the cgroup and ulimit limits."""
    count, used = resources.memory.count, psutil.Process().memory_info()
    headrooms = [limit // count - used.rss for limit in _read_memory_limits()]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            headrooms.append(limit - taken)
    return max(0, min([psutil.virtual_memory().available // count, *headrooms]))


def _read_memory_limits() -> Iterator[int]:
    """Yields the memory limits of a container or Slurm job, which /proc/meminfo does not show."""
    for (limit,) in _read_cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"]):
        yield limit


def _read_cpu_quotas() -> Iterator[float]:
    """Yields the limits of a container on its CPU time, each as a number of CPUs."""
    names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for quota, period in _read_cgroup_limits("cpu", ["cpu.max"], names):
        yield quota / period


def _read_cgroup_limits(
    controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yields the numbers in some files, for each enclosing cgroup in which they set a limit."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            # Only cgroup v1 names its controllers.
            names = v1_files if controllers else v2_files
            paths = [_CGROUPS / controllers / group / name for name in names]
            if all(os.access(path, os.R_OK) for path in paths):
                words = [word for path in paths for word in path.read_text().split()]
                if all(word.isdigit() for word in words):  # `max` and -1 mean no limit
                    yield [int(word) for word in words]
