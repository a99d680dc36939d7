"""Loads replicas onto free workers, whenever a stage has fewer than the router wants."""

import dataclasses
import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from rollmesh._engine import core
from rollmesh.errors import LostWorkerError, print_stderr
from rollmesh.serving.deployment import Deployment

_TICK_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 30
# Workers that die while loading may be unlucky, but not this often in a row.
_MAX_LOAD_FAILURES = 5


@dataclasses.dataclass(eq=False)
class _ReplicaState:
    """The slots of one replica. They are fixed, so that the user decides which host has what."""

    stage: int
    slots: range
    loading: Future[None] | None = None
    mesh: list[int] = dataclasses.field(default_factory=list)
    used_at: float = 0
    failures: int = 0
    next_try: float = 0


def list_slot_stages(deployment: Deployment) -> list[int]:
    """The stage of each slot."""
    return [
        stage for stage, plan in enumerate(deployment.plans) for _ in range(plan.most * plan.size)
    ]


def list_tp_groups(deployment: Deployment) -> list[range]:
    """The slots of each set of workers that split a layer."""
    sizes = [plan.tp for plan in deployment.plans for _ in range(plan.most * plan.pp)]
    ends = itertools.accumulate(sizes)
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]


class ReplicaManager:
    def __init__(
        self,
        deployment: Deployment,
        pool: core.Pool,
        service: core.Service,
        devices: core.Devices,
        outage_timeout: float,
    ) -> None:
        """`outage_timeout` is how long a stage may lack both a replica and workers to load one."""
        self._deployment, self._pool, self._service, self._devices = (
            deployment,
            pool,
            service,
            devices,
        )
        self._outage_timeout = outage_timeout
        self._replicas: list[_ReplicaState] = []
        for stage, plan in enumerate(deployment.plans):
            for _ in range(plan.most):
                first = self._replicas[-1].slots.stop if self._replicas else 0
                self._replicas.append(_ReplicaState(stage, range(first, first + plan.size)))
        self._loaders = ThreadPoolExecutor(len(self._replicas))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        """Returns when each stage has its least number of replicas, or raises the first failure."""
        self._fill()
        for replica in self._replicas:
            if replica.loading:
                replica.loading.result()
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        self._service.close()  # or it would replace the replicas that fail next
        self._pool.abandon("the server is stopping.")
        self._loaders.shutdown()

    def _keep(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            for replica in self._replicas:
                if replica.loading and replica.loading.done():
                    self._note_outcome(replica, replica.loading.exception())
                    replica.loading = None
            self._fill()

    def _note_outcome(self, replica: _ReplicaState, error: BaseException | None) -> None:
        replica.failures = replica.failures + 1 if error else 0
        if not error:
            return
        for worker in replica.mesh:
            self._pool.dismiss(worker)
        reason = (
            f"a replica of `{self._deployment.plans[replica.stage].name}` does not load: {error}"
        )
        print_stderr(reason)
        if not isinstance(error, LostWorkerError) or replica.failures >= _MAX_LOAD_FAILURES:
            self._service.give_up(replica.stage, reason)
            replica.next_try = time.monotonic() + min(2**replica.failures, _LONGEST_PAUSE_SECONDS)

    def _fill(self) -> None:
        now = time.monotonic()
        # In this order, a replica that has just been lost is not mistaken for free workers.
        statuses = self._service.status()
        by_slot = {rank % self._pool.size: rank for rank in sorted(self._pool.present())}
        for stage, status in enumerate(statuses):
            own = [replica for replica in self._replicas if replica.stage == stage]
            free = [
                replica
                for replica in own
                if not replica.loading and replica.mesh not in status.meshes
            ]
            missing = status.wanted - (len(own) - len(free))
            for replica in own:
                mesh = [by_slot[slot] for slot in replica.slots if slot in by_slot]
                is_whole = len(mesh) == len(replica.slots)
                if replica not in free or is_whole:
                    replica.used_at = now
                if replica in free and is_whole and missing > 0 and now >= replica.next_try:
                    replica.mesh, missing = mesh, missing - 1
                    replica.loading = self._loaders.submit(self._load, stage, mesh)
            if now - max(replica.used_at for replica in own) > self._outage_timeout:
                name = self._deployment.plans[stage].name
                self._service.give_up(
                    stage, f"`{name}` has lost its workers, and no others have joined."
                )

    def _load(self, stage: int, mesh: list[int]) -> None:
        workers = core.DeviceMesh(mesh, core.MeshShape(dp=len(mesh)))
        group = core.WorkerGroup(self._pool, core.Placement(workers))
        core.open_devices(group, self._devices.type, self._devices.kernels)
        self._service.add_replica(stage, self._deployment.load(self._pool, stage, mesh))
