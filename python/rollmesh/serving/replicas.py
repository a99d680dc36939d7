"""Loads a replica onto free workers whenever a stage has fewer than the router wants."""

import dataclasses
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from rollmesh._engine import core
from rollmesh.errors import LostWorkerError, print_stderr
from rollmesh.serving.deployment import Deployment

_TICK_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 30
# A load that fails because a worker died is retried at once. After this many failures in a row, it
# is treated as any other error: retries back off, and a stage with no replica fails requests.
_MAX_LOAD_FAILURES = 5


@dataclasses.dataclass(eq=False)
class _ReplicaState:
    """One possible replica of a stage, whether or not it is loaded.

    A slot is a worker's original rank, which the worker's replacement inherits. A replica's slots
    are fixed, so the user decides which host runs which stage.
    """

    stage: int
    slots: range
    loading: Future[None] | None = None
    mesh: list[int] = dataclasses.field(default_factory=list)  # the workers' ranks
    available_at: float = 0  # when it was last loaded, loading, or had all its workers
    failures: int = 0
    next_try: float = 0


def list_slot_stages(deployment: Deployment) -> list[int]:
    """Returns the index of the stage that each worker slot belongs to."""
    return [
        stage
        for stage, config in enumerate(deployment.stage_options)
        for _ in range(config.max_replicas * config.workers_per_replica)
    ]


def list_groups(deployment: Deployment, axis: Literal["tp", "ep"]) -> list[range]:
    """Returns the worker slots of each tensor-parallel or expert-parallel group."""
    groups: list[range] = []
    first = 0
    for config in deployment.stage_options:
        size, stride = (config.tp, 1) if axis == "tp" else (config.ep, config.pp * config.tp)
        end = first + config.max_replicas * config.workers_per_replica
        for start in range(first, end, size * stride):
            groups += (range(start + at, start + size * stride, stride) for at in range(stride))
        first = end
    return groups


class ReplicaManager:
    """Loads replicas from a background thread, to scale a stage up or to replace a lost one."""

    def __init__(
        self,
        deployment: Deployment,
        pool: core.WorkerPool,
        service: core.RouterService,
        devices: core.DeviceCapabilities,
        outage_timeout: float,
    ) -> None:
        """A stage that has had no replica, and no workers to load one on, for `outage_timeout`
        seconds starts to fail its requests.
        """
        self._deployment, self._pool, self._service, self._devices = (
            deployment,
            pool,
            service,
            devices,
        )
        self._outage_timeout = outage_timeout
        self._replicas: list[_ReplicaState] = []
        for stage, config in enumerate(deployment.stage_options):
            for _ in range(config.max_replicas):
                first = self._replicas[-1].slots.stop if self._replicas else 0
                self._replicas.append(
                    _ReplicaState(stage, range(first, first + config.workers_per_replica))
                )
        self._loaders = ThreadPoolExecutor(len(self._replicas))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._monitor, daemon=True)

    def start(self) -> None:
        """Waits until each stage has its minimum of replicas. Raises the first load error."""
        self._load_missing()
        for replica in self._replicas:
            if replica.loading:
                replica.loading.result()
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        # Stop the router first, or it would treat the replicas that abort next as lost.
        self._service.close()
        self._pool.abort("the server is stopping.")
        self._loaders.shutdown()

    def _monitor(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            for replica in self._replicas:
                if replica.loading and replica.loading.done():
                    self._handle_load_result(replica, replica.loading.exception())
                    replica.loading = None
            self._load_missing()

    def _handle_load_result(self, replica: _ReplicaState, error: BaseException | None) -> None:
        replica.failures = replica.failures + 1 if error else 0
        if not error:
            return
        for worker in replica.mesh:
            self._pool.evict(worker)
        name = self._deployment.stage_options[replica.stage].name
        reason = f"a replica of `{name}` does not load: {error}"
        print_stderr(reason)
        if not isinstance(error, LostWorkerError) or replica.failures >= _MAX_LOAD_FAILURES:
            self._service.mark_unavailable(replica.stage, reason)
            replica.next_try = time.monotonic() + min(2**replica.failures, _MAX_BACKOFF_SECONDS)

    def _load_missing(self) -> None:
        now = time.monotonic()
        # Read the router's status before the live workers. In the other order, the dead workers of
        # a replica that was lost in between would look free.
        statuses = self._service.status()
        # A replacement worker's rank is its slot plus a multiple of the pool's size.
        by_slot = {rank % self._pool.size: rank for rank in sorted(self._pool.live_workers())}
        for stage, status in enumerate(statuses):
            stage_replicas = [replica for replica in self._replicas if replica.stage == stage]
            free = [
                replica
                for replica in stage_replicas
                if not replica.loading and replica.mesh not in status.meshes
            ]
            missing = status.target_replicas - (len(stage_replicas) - len(free))
            for replica in stage_replicas:
                mesh = [by_slot[slot] for slot in replica.slots if slot in by_slot]
                has_all_workers = len(mesh) == len(replica.slots)
                if replica not in free or has_all_workers:
                    replica.available_at = now
                if replica in free and has_all_workers and missing > 0 and now >= replica.next_try:
                    replica.mesh, missing = mesh, missing - 1
                    replica.loading = self._loaders.submit(self._load, stage, mesh)
            if now - max(replica.available_at for replica in stage_replicas) > self._outage_timeout:
                name = self._deployment.stage_options[stage].name
                self._service.mark_unavailable(
                    stage, f"`{name}` has lost its workers, and no others have joined."
                )

    def _load(self, stage: int, mesh: list[int]) -> None:
        workers = core.DeviceMesh(mesh, core.MeshShape(dp=len(mesh)))
        group = core.WorkerGroup(self._pool, core.Placement(workers))
        core.open_devices(group, self._devices.type, self._devices.kernels)
        self._service.add_replica(stage, self._deployment.load(self._pool, stage, mesh))
