"""Detects that torchrun, srun or ROLLMESH_HOSTS has started this process as one of several."""

import contextlib
import dataclasses
import functools
import ipaddress
import os
import re
import socket
import zlib
from collections.abc import Callable

from rollmesh.config.recipe import Settings
from rollmesh.distributed.credentials import JobCredentials, shared_token
from rollmesh.errors import InputError

_DEFAULT_PORT = 29500


@dataclasses.dataclass(frozen=True)
class LaunchEnv:
    """This process's role among several that an outside launcher has started.

    Each of them runs a worker, and rank 0 is also the controller.
    """

    credentials: JobCredentials
    store_address: str | None = None  # where to host the rendezvous store, if this process must

    @property
    def is_rank_zero(self) -> bool:
        return self.credentials.ranks == (0,)


def is_launched_alone() -> bool:
    """Returns whether torchrun, srun or ROLLMESH_HOSTS has started exactly one process."""
    launch = _find_launch()
    return launch is not None and launch[1] == 1


def find_rank() -> tuple[int, int]:
    """Returns this process's first rank, and the number of ranks that the launcher has started."""
    if not (launch_env := find_launch_env(Settings(model="unread"))):
        return 0, 1
    return launch_env.credentials.ranks[0], launch_env.credentials.workers


def find_launch_env(settings: Settings) -> LaunchEnv | None:
    if not (launch := _find_launch()):
        return None
    source, size, find = launch
    if size <= 1:
        return None
    if settings.launcher != "auto" or settings.workers not in (None, size):
        key = "launcher" if settings.launcher != "auto" else "workers"
        raise InputError(
            f"`{key}` is {getattr(settings, key)}, but this is one of {size} processes that were "
            f"started together ({source}). Set `{key}` to auto, or start one process."
        )
    return find(
        JobCredentials("", 0, size, shared_token(), settings.cluster, settings.device != "cpu")
    )


def _find_launch() -> tuple[str, int, Callable[[JobCredentials], LaunchEnv]] | None:
    """Detects the launcher from the environment.

    Returns the variable that revealed it, its number of processes, and a function that works out
    this process's rank and addresses.
    """
    # Check for torchrun before Slurm, because srun may have started torchrun.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "WORLD_SIZE", _number("WORLD_SIZE"), _by_rank
    if "ROLLMESH_HOSTS" in os.environ:
        return "ROLLMESH_HOSTS", len(_hosts()), _by_host
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return "SLURM_STEP_NUM_TASKS", _number("SLURM_STEP_NUM_TASKS"), _by_slurm
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("WORLD_SIZE is set, but RANK is not. Set both, or neither.")
    return None


def _number(variable: str, default: int | None = None, below: int = 2**16) -> int:
    text = os.environ.get(variable, "" if default is None else str(default)).strip()
    if not text.isdecimal() or int(text) >= below:
        raise InputError(f"{variable} is {text or 'not set'}. Give it a number, 0 to {below - 1}.")
    return int(text)


def _by_rank(credentials: JobCredentials) -> LaunchEnv:
    if not (host := os.environ.get("MASTER_ADDR", "").strip()):
        raise InputError("MASTER_ADDR is not set. Set it to the address of rank 0's host.")
    rank = _number("RANK", below=credentials.workers)
    credentials = dataclasses.replace(
        credentials, host=host, port=_number("MASTER_PORT", _DEFAULT_PORT), ranks=(rank,)
    )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return LaunchEnv(dataclasses.replace(credentials, generation=0))
    return _with_own_store(credentials)


def _by_slurm(credentials: JobCredentials) -> LaunchEnv:
    # Replace each range with its first number, so that gpu[07-09,12],cpu1 becomes gpu07,cpu1.
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    is_alone = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return _with_own_store(
        dataclasses.replace(
            credentials,
            host="127.0.0.1" if is_alone else os.environ.get("MASTER_ADDR", nodes.split(",")[0]),
            # The default port differs between job steps, and is below Linux's ephemeral range.
            port=_number("MASTER_PORT", 20000 + zlib.crc32(step.encode()) % 9000),
            token=f"{credentials.token} {step}",
            ranks=(_number("SLURM_PROCID", below=credentials.workers),),
        )
    )


def _hosts() -> list[str]:
    return os.environ["ROLLMESH_HOSTS"].replace(",", " ").split()


def _by_host(credentials: JobCredentials) -> LaunchEnv:
    hosts = _hosts()
    here = {host for host in set(hosts) if _is_this_host(host)}
    ranks = [rank for rank, host in enumerate(hosts) if host in here]
    if not ranks:
        raise InputError(
            f"ROLLMESH_HOSTS does not name this host, {socket.gethostname()}. Add its name or "
            "address, once for each process that runs here."
        )
    port = _number("MASTER_PORT", _DEFAULT_PORT)
    if ranks[0] == 0 and len(ranks) > 1:
        ranks = [0] if _claim_rank_zero(port) else ranks[1:]
    return _with_own_store(
        dataclasses.replace(credentials, host=hosts[0], port=port, ranks=tuple(ranks))
    )


def _addresses(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        return [(entry[0], str(entry[4][0])) for entry in socket.getaddrinfo(host, None)]
    except (socket.gaierror, UnicodeError):
        return []


def _is_this_host(host: str) -> bool:
    if host == socket.gethostname():
        return True
    for family, address in _addresses(host):
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, 0))
            return True
    return False


@functools.cache
def _claim_rank_zero(port: int) -> socket.socket | None:
    """Elects rank 0 among a host's processes, and returns None to those that lose.

    The lock is an abstract Unix socket. The cache keeps it open for the life of the process.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0rollmesh-{port}")
    except OSError:
        lock.close()
        return None
    return lock


def _with_own_store(credentials: JobCredentials) -> LaunchEnv:
    if credentials.ranks != (0,):
        return LaunchEnv(credentials)
    addresses = [address for _, address in _addresses(credentials.host)]
    is_literal = credentials.host in ("localhost", *addresses)
    if is_literal or any(not ipaddress.ip_address(each).is_loopback for each in addresses):
        return LaunchEnv(credentials, credentials.host)
    # This host resolves its own name to loopback or not at all, while other hosts may resolve it to
    # a real address. So listen on every interface.
    return LaunchEnv(dataclasses.replace(credentials, host="127.0.0.1"), "0.0.0.0")
