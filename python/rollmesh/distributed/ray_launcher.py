"""Starts the workers as Ray tasks. Ray only places them, and carries none of their data."""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from rollmesh.config.recipe import Settings
from rollmesh.distributed.credentials import JobCredentials
from rollmesh.distributed.local_launcher import join_as_worker
from rollmesh.errors import InputError, LostWorkerError, WorkerError, first_line

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def _preserving_sigterm_handler() -> Iterator[None]:
    """Restores the SIGTERM handler, which Ray's `init` and `shutdown` replace with an exit."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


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
        self._group: Any = None
        self._tasks: list[Any] = []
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

    def start(self, all_credentials: Sequence[JobCredentials]) -> None:
        ray = self._ray
        bundle = self._bundle(len(all_credentials))
        # Pack GPU workers, since GPUs communicate fastest within a node. Spread CPU workers, so
        # that each has a node's memory bandwidth to itself.
        strategy = "PACK" if self._has_gpus else "SPREAD"
        self._group = ray.util.placement_group([bundle] * len(all_credentials), strategy)
        seconds = self._settings.cluster.join_timeout
        need = f"{len(all_credentials)} workers with " + " and ".join(
            f"{count} {kind}" for kind, count in bundle.items()
        )
        print(f"asking Ray for {need} each", file=sys.stderr)
        if not ray.wait([self._group.ready()], timeout=seconds)[0]:
            raise WorkerError(
                f"Ray found no room for {need} each within {seconds:g} s. See `ray status`. Lower "
                "`workers`, or raise `cluster.join_timeout`."
            )
        task = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), max_retries=0)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        self._tasks = [
            task(join_as_worker)
            .options(scheduling_strategy=place(self._group, index))
            .remote(credentials)
            for index, credentials in enumerate(all_credentials)
        ]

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
        if self._group:
            self._errors(timeout=2)
            self._ray.util.remove_placement_group(self._group)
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

    def _bundle(self, workers: int) -> dict[str, int]:
        """Returns each worker's Ray resources: an equal share of a node's cores, and any GPU."""
        per_node = math.ceil(workers / max(1, len(self._nodes)))
        shares = [
            node.get("CPU", 0) // (node["GPU"] if self._has_gpus else per_node)
            for node in self._nodes
        ]
        return {"CPU": max(1, int(min(shares, default=1)))} | ({"GPU": 1} if self._has_gpus else {})

    def _errors(self, timeout: float) -> list[tuple[int, InputError | WorkerError]]:
        errors: list[tuple[int, InputError | WorkerError]] = []
        if not self._tasks:
            return errors
        for task in self._ray.wait(self._tasks, num_returns=len(self._tasks), timeout=timeout)[0]:
            rank = self._tasks.index(task)
            try:
                self._ray.get(task)
            except self._ray.exceptions.RayTaskError as error:
                is_ours = isinstance(error.cause, InputError | WorkerError)
                errors.append((rank, error.cause if is_ours else WorkerError(repr(error.cause))))
            except self._ray.exceptions.RayError as error:  # the task's process or node has died
                errors.append((rank, LostWorkerError(first_line(error))))
        return errors
