"""A worker's share of its host: cores, a GPU and memory."""

import dataclasses
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from rollmesh._engine import core
from rollmesh.distributed.gpus import assign_gpus, list_visible_gpus
from rollmesh.errors import InputError

# By the controller's name in /proc/self/cgroup, which has none for cgroup v2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@dataclasses.dataclass(frozen=True)
class Turn:
    """Which one this is of the workers that can use the same things."""

    index: int = 0
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Share:
    cores: Turn = Turn()
    memory: Turn = Turn()
    gpu: int = 0  # its number in this process
    gpu_workers: tuple[int, ...] = (0,)  # all that use that GPU, this one included
    may_share_gpu: bool = False


def notes(*, uses_gpus: bool) -> dict[str, str]:
    """What this process can use. Slurm and Ray may already have given each worker its own."""
    return {
        "cores": f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}",
        "gpus": " ".join(list_visible_gpus()) if uses_gpus else "",
    }


def find_gpus(membership: core.Membership) -> list[str | None]:
    """The UUID of each seat's GPU. Every member of a job finds the same."""
    members = membership.members
    return assign_gpus([members[seat].notes["gpus"].split() for seat in range(len(members) - 1)])


def find_share(membership: core.Membership, teams: Sequence[int]) -> Share:
    """A server has a team for each seat: its stage. The replicas of a stage split the cores, and
    stages use the same ones, so that a lone request has them all wherever it is."""
    members, seat = membership.members, membership.seat
    me = members[seat]

    def turn(note: str) -> Turn:
        rivals = [
            rank
            for rank, member in sorted(members.items())
            if rank != core.CONTROLLER
            and (member.address, member.notes.get(note)) == (me.address, me.notes.get(note))
            and (note != "cores" or not teams or teams[rank] == teams[seat])
        ]
        return Turn(rivals.index(seat), len(rivals))

    share = Share(turn("cores"), turn("memory"), may_share_gpu=bool(teams))
    gpus = find_gpus(membership)
    if (own := gpus[seat]) is None:
        return share
    return dataclasses.replace(
        share,
        gpu=me.notes["gpus"].split().index(own),
        gpu_workers=tuple(other for other, gpu in enumerate(gpus) if gpu == own),
    )


def pin_to_cores(share: Share) -> list[int]:
    """Returns the processors' numbers. Workers that outnumber the cores take turns on them."""
    by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    cores = list(by_core.values())
    index, count = share.cores.index, share.cores.count
    first = index * len(cores) // count
    mine = cores[first : max(first + 1, (index + 1) * len(cores) // count)]
    cpus = [cpu for each in mine for cpu in each]
    os.sched_setaffinity(0, cpus)
    # torchrun sets it to 1 unless the user has.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if not threads or (threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        torch.set_num_threads(len(mine))
    return cpus


def take_device(name: str, share: Share) -> torch.device:
    if name == "cpu" or not torch.cuda.is_available():
        if name == "cuda":
            raise InputError(
                "`device` is cuda, but torch finds no GPU. Use `device: cpu` or `auto`."
            )
        return torch.device("cpu")
    if len(share.gpu_workers) > 1 and not share.may_share_gpu:
        first, second, *_ = share.gpu_workers
        raise InputError(
            f"workers {first} and {second} would share a GPU, but each needs its own. Lower "
            "`workers` and the `dp`, `tp` and `pp` in `placement`, give the job more GPUs, or set "
            "`device: cpu`."
        )
    device = torch.device("cuda", share.gpu)
    torch.cuda.set_device(device)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """GPUs before Ampere only emulate it."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def free_bytes(device: torch.device, share: Share) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier run in this process left
        return torch.cuda.mem_get_info(device)[0] // len(share.gpu_workers)
    return free_host_bytes(share)


def free_host_bytes(share: Share) -> int:
    count, used = share.memory.count, psutil.Process().memory_info()
    rooms = [limit // count - used.rss for limit in _read_cgroup_limits()]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - taken)
    return max(0, min([psutil.virtual_memory().available // count, *rooms]))


def _read_cgroup_limits() -> Iterator[int]:
    """A container's or a Slurm job's, which /proc/meminfo does not show."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents) if controller in _LIMIT_FILES else ():
            path = Path("/sys/fs/cgroup", controller, group, _LIMIT_FILES[controller])
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)
