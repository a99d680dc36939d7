"""Starts the workers as Ray tasks. Ray only places them, and carries none of their data."""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import threading
import time
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from rollmesh.config.recipe import Settings
from rollmesh.distributed.credentials import JobCredentials
from rollmesh.distributed.local_launcher import join_as_worker
from rollmesh.errors import InputError, LostWorkerError, WorkerError, first_line, print_stderr

_CONNECT_SECONDS = 10
_RETRY_SECONDS = 10  # the least time between two starts of a slot's task


@contextlib.contextmanager
def _preserving_sigterm_handler() -> Iterator[None]:
    """Restores the SIGTERM handler, which Ray's `init` and `shutdown` replace with an exit."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _run_task(credentials: JobCredentials, folder: str) -> None:
    """Runs a worker in the command's folder if this node has it, so that relative paths hold."""
    with contextlib.chdir(folder if os.path.isdir(folder) else "."):
        join_as_worker(credentials)


@dataclasses.dataclass
class _Reservation:
    """A placement group with a bundle for each of some slots, and the tasks that run in it."""

    group: Any
    tasks: dict[int, Any] = dataclasses.field(default_factory=dict)  # by slot
    started_at: dict[int, float] = dataclasses.field(default_factory=dict)


class RayLauncher:
    def __init__(self, settings: Settings) -> None:
        try:
            import ray
        except ImportError:
            raise InputError(
                "`launcher` is ray, but Ray is missing. Run `pip install ray`."
            ) from None
        self._ray: Any = ray
        self._settings = settings
        self._folder = os.getcwd()
        self._all_credentials: Sequence[JobCredentials] = ()
        self._reservations: dict[range, _Reservation] = {}  # by their slots
        self._was_connected = self._ray.is_initialized()
        if not self._was_connected:
            self._connect(settings.cluster.ray_address or os.environ.get("RAY_ADDRESS", "auto"))
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        self._has_gpus = settings.device == "cuda" or (
            settings.device == "auto" and any(node.get("GPU") for node in nodes)
        )
        self._nodes = [node for node in nodes if node.get("GPU" if self._has_gpus else "CPU")]

    @property
    def address(self) -> str:
        """This host's IP address within the Ray cluster."""
        return str(self._ray.util.get_node_ip_address())

    @property
    def default_worker_count(self) -> int:
        """One worker for each GPU, or for each node if the job uses no GPUs."""
        return max(1, sum(int(node["GPU"]) if self._has_gpus else 1 for node in self._nodes))

    def start(self, all_credentials: Sequence[JobCredentials], groups: Sequence[range]) -> None:
        """Waits for room for the slots of `groups`, and starts their workers.

        Each group is placed as a whole. A server has one for each replica, and may ask for more
        with `keep`.
        """
        self._all_credentials = all_credentials
        need = self._describe(sum(map(len, groups)))
        print_stderr(f"asking Ray for {need}")
        for slots in sorted(groups, key=len, reverse=True):  # the largest are the hardest to fit
            self._reserve(slots)
        ready = [each.group.ready() for each in self._reservations.values()]
        seconds = self._settings.cluster.join_timeout
        if self._ray.wait(ready, num_returns=len(ready), timeout=seconds)[1]:
            fewer = "Ask for fewer in --stages" if self._is_server else "Lower `workers`"
            raise WorkerError(
                f"Ray found no room for {need} within {seconds:g} s. See `ray status`. {fewer}, or "
                "raise `cluster.join_timeout`."
            )
        self._start_missing_tasks()

    def keep(self, groups: Collection[range]) -> None:
        """Reserves these groups, releases all others, and restarts the tasks that have ended.

        It does not wait for room. Ray moves the bundles of a lost node to other nodes, and a task
        waits for its bundle.
        """
        for slots in self._reservations.keys() - set(groups):
            self._ray.util.remove_placement_group(self._reservations.pop(slots).group)
        for slots in set(groups) - self._reservations.keys():
            print_stderr(f"asking Ray for {self._describe(len(slots))}")
            self._reserve(slots)
        for slot, error in self._find_ended(timeout=0).items():
            print_stderr(f"Ray's task of worker {slot} has ended{f': {error}' if error else '.'}")
            for reservation in self._reservations.values():
                reservation.tasks.pop(slot, None)
        self._start_missing_tasks()

    def check(self) -> None:
        """Raises the error of the first worker whose Ray task has failed, if any."""
        for rank, error in self._errors(timeout=0):
            raise type(error)(f"worker {rank}: {error}")

    def deaths(self) -> list[str]:
        errors = self._errors(timeout=0.5)
        return [
            f"{first_line(error)}." for _, error in errors if isinstance(error, LostWorkerError)
        ]

    def close(self) -> None:
        self._find_ended(timeout=2)
        for reservation in self._reservations.values():
            self._ray.util.remove_placement_group(reservation.group)
        if not self._was_connected:
            with _preserving_sigterm_handler():
                self._ray.shutdown()

    def _connect(self, address: str) -> None:
        try:
            place = urllib.parse.urlsplit(f"//{address}")
            # Probe the port first: Ray would retry a dead address for minutes, ignoring signals.
            if place.port:
                socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
            with _preserving_sigterm_handler():
                self._ray.init(address, logging_level="error")
        except (OSError, ValueError) as error:
            fault = "on this host" if address == "auto" else f"at {address} ({first_line(error)})"
            raise InputError(
                f"no Ray cluster answers {fault}. Start one with `ray start --head`, or give its "
                "host:port in `cluster.ray_address`."
            ) from None

    @property
    def _is_server(self) -> bool:
        return self._all_credentials[0].is_elastic

    @property
    def _bundle(self) -> dict[str, int]:
        """Each worker's Ray resources: an equal share of a node's cores, and any GPU."""
        per_node = math.ceil(len(self._all_credentials) / max(1, len(self._nodes)))
        shares = [
            node.get("CPU", 0) // (node["GPU"] if self._has_gpus else per_node)
            for node in self._nodes
        ]
        return {"CPU": max(1, int(min(shares, default=1)))} | ({"GPU": 1} if self._has_gpus else {})

    def _describe(self, workers: int) -> str:
        resources = " and ".join(f"{count} {kind}" for kind, count in self._bundle.items())
        if workers == 1:
            return f"1 worker with {resources}"
        return f"{workers} workers with {resources} each"

    def _reserve(self, slots: range) -> None:
        # Pack GPU workers and the workers of a served replica, which communicate fastest within a
        # node. Spread other CPU workers, so that each has a node's memory bandwidth to itself.
        strategy = "PACK" if self._has_gpus or self._is_server else "SPREAD"
        group = self._ray.util.placement_group([self._bundle] * len(slots), strategy)
        self._reservations[slots] = _Reservation(group)

    def _start_missing_tasks(self) -> None:
        bundle, now = self._bundle, time.monotonic()
        place = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        for slots, reservation in self._reservations.items():
            for index, slot in enumerate(slots):
                started_at = reservation.started_at.get(slot, -math.inf)
                if slot in reservation.tasks or now < started_at + _RETRY_SECONDS:
                    continue
                task = self._ray.remote(_run_task).options(
                    num_cpus=bundle["CPU"],
                    num_gpus=bundle.get("GPU", 0),
                    max_retries=0,
                    scheduling_strategy=place(reservation.group, index),
                )
                reservation.tasks[slot] = task.remote(self._all_credentials[slot], self._folder)
                reservation.started_at[slot] = now

    def _errors(self, timeout: float) -> list[tuple[int, InputError | WorkerError]]:
        return [(slot, error) for slot, error in self._find_ended(timeout).items() if error]

    def _find_ended(self, timeout: float) -> dict[int, InputError | WorkerError | None]:
        """Returns the slots whose tasks have ended, each with its error if it had one."""
        slots = {
            task: slot for each in self._reservations.values() for slot, task in each.tasks.items()
        }
        ended: dict[int, InputError | WorkerError | None] = {}
        if not slots:
            return ended
        for task in self._ray.wait(list(slots), num_returns=len(slots), timeout=timeout)[0]:
            try:
                ended[slots[task]] = self._ray.get(task)
            except self._ray.exceptions.RayTaskError as error:
                is_ours = isinstance(error.cause, InputError | WorkerError)
                ended[slots[task]] = error.cause if is_ours else WorkerError(repr(error.cause))
            except self._ray.exceptions.RayError as error:  # the task's process or node has died
                ended[slots[task]] = LostWorkerError(first_line(error))
        return ended
