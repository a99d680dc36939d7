"""Loads a replica onto free workers whenever a stage has fewer than the router wants."""

import dataclasses
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Literal

from rollmesh._engine import core
from rollmesh.distributed.elastic_slots import ElasticSlots, ReplicaSlots
from rollmesh.errors import LostWorkerError, print_stderr
from rollmesh.serving.deployment import Deployment

_TICK_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 30
# A load that fails because a worker died is retried at once. After this many failures in a row, it
# is treated as any other error: retries back off, and a stage with no replica fails requests.
_MAX_LOAD_FAILURES = 5


@dataclasses.dataclass(eq=False)
class _ReplicaState:
    """One possible replica of a stage, whether or not it is loaded."""

    stage: int
    slots: range
    is_wanted: bool  # whether it is loaded, or is to be as soon as it can
    loading: Future[None] | None = None
    mesh: list[int] = dataclasses.field(default_factory=list)  # the workers' ranks
    available_at: float = 0  # when it was last loaded, loading, or had all its workers
    failures: int = 0
    next_try: float = 0


def list_replicas(deployment: Deployment) -> list[ReplicaSlots]:
    """Gives out the worker slots to each stage's most replicas, in the order of the stages."""
    replicas: list[ReplicaSlots] = []
    for stage, config in enumerate(deployment.stage_options):
        for index in range(config.max_replicas):
            first = replicas[-1].slots.stop if replicas else 0
            slots = range(first, first + config.workers_per_replica)
            replicas.append(ReplicaSlots(stage, slots, is_spare=index >= config.min_replicas))
    return replicas


def open_devices(
    pool: core.WorkerPool, ranks: list[int], device: str, kernels: str
) -> core.DeviceCapabilities:
    mesh = core.DeviceMesh(ranks, core.MeshShape(dp=len(ranks)))
    return core.open_devices(core.WorkerGroup(pool, core.Placement(mesh)), device, kernels)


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
        slots: ElasticSlots,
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
        self._slots, self._outage_timeout = slots, outage_timeout
        self._replicas = [
            _ReplicaState(each.stage, each.slots, not each.is_spare, available_at=time.monotonic())
            for each in list_replicas(deployment)
        ]
        self._loaders = ThreadPoolExecutor(len(self._replicas))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._monitor, daemon=True)

    def start(self) -> None:
        """Waits until each stage has its minimum of replicas. Raises the first load error."""
        self._load_missing()
        loads = {replica.loading for replica in self._replicas if replica.loading}
        while loads:
            done, loads = wait(loads, _TICK_SECONDS)
            for load in done:
                load.result()
            self._slots.refresh()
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
        # Read the router's status before the live workers. In the other order, the dead workers of
        # a replica that was lost in between would look free.
        statuses = self._service.status()
        ranks = self._slots.refresh()
        for stage, status in enumerate(statuses):
            self._fill_stage(stage, status, ranks)
        self._slots.keep([replica.slots for replica in self._replicas if replica.is_wanted])

    def _fill_stage(self, stage: int, status: core.StageStatus, ranks: dict[int, int]) -> None:
        """Chooses the replicas that the stage should have, and loads those that have workers."""
        now = time.monotonic()

        def has_workers(replica: _ReplicaState) -> bool:
            return all(slot in ranks for slot in replica.slots)

        replicas = [replica for replica in self._replicas if replica.stage == stage]
        free = [each for each in replicas if not each.loading and each.mesh not in status.meshes]
        for replica in replicas:
            if replica not in free or has_workers(replica):
                replica.available_at = now
        missing = status.target_replicas - (len(replicas) - len(free))
        free.sort(key=lambda each: (now < each.next_try, not has_workers(each), not each.is_wanted))
        for index, replica in enumerate(free):
            replica.is_wanted = index < missing
            if replica.is_wanted and has_workers(replica) and now >= replica.next_try:
                replica.mesh = [ranks[slot] for slot in replica.slots]
                replica.loading = self._loaders.submit(self._load, stage, replica.mesh)
        if now - max(replica.available_at for replica in replicas) > self._outage_timeout:
            name = self._deployment.stage_options[stage].name
            self._service.mark_unavailable(
                stage,
                f"`{name}` has lost its workers, and no others have joined. {self._slots.remedy}",
            )

    def _load(self, stage: int, mesh: list[int]) -> None:
        open_devices(self._pool, mesh, self._devices.type, self._devices.kernels)
        program = self._deployment.load(self._pool, stage, mesh)
        name = self._deployment.stage_options[stage].name
        workers = ", ".join(map(self._slots.name, mesh))
        print_stderr(f"a replica of `{name}` is ready on {workers}")
        self._service.add_replica(stage, program)
