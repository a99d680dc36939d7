"""Loads replicas onto free workers, whenever a stage has fewer than the router wants."""

import dataclasses
import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from rollmesh._engine import core
from rollmesh.errors import LostWorkerError, tell
from rollmesh.serving.deployment import Deployment

_TICK_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 30
# Workers that die while loading may be unlucky, but not this often in a row.
_PATIENCE = 5


@dataclasses.dataclass(eq=False)
class _Berth:
    """The seats of one replica. They are fixed, so that the user decides which host has what."""

    stage: int
    seats: range
    loading: Future[None] | None = None
    mesh: list[int] = dataclasses.field(default_factory=list)
    used_at: float = 0
    failures: int = 0
    next_try: float = 0


def list_teams(deployment: Deployment) -> list[int]:
    """The stage of each seat."""
    return [
        stage for stage, plan in enumerate(deployment.plans) for _ in range(plan.most * plan.size)
    ]


def list_tp_groups(deployment: Deployment) -> list[range]:
    """The seats of each set of workers that split a layer."""
    sizes = [plan.tp for plan in deployment.plans for _ in range(plan.most * plan.pp)]
    ends = itertools.accumulate(sizes)
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]


class Fleet:
    def __init__(
        self,
        deployment: Deployment,
        pool: core.Pool,
        service: core.Service,
        devices: core.Devices,
        patience: float,
    ) -> None:
        """`patience` is how long a stage may have no replica and no workers to load one on."""
        self._deployment, self._pool, self._service, self._devices = (
            deployment,
            pool,
            service,
            devices,
        )
        self._patience = patience
        self._berths: list[_Berth] = []
        for stage, plan in enumerate(deployment.plans):
            for _ in range(plan.most):
                first = self._berths[-1].seats.stop if self._berths else 0
                self._berths.append(_Berth(stage, range(first, first + plan.size)))
        self._loaders = ThreadPoolExecutor(len(self._berths))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        """Returns when each stage has its least number of replicas, or raises the first failure."""
        self._fill()
        for berth in self._berths:
            if berth.loading:
                berth.loading.result()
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
            for berth in self._berths:
                if berth.loading and berth.loading.done():
                    self._note_outcome(berth, berth.loading.exception())
                    berth.loading = None
            self._fill()

    def _note_outcome(self, berth: _Berth, error: BaseException | None) -> None:
        berth.failures = berth.failures + 1 if error else 0
        if not error:
            return
        for worker in berth.mesh:
            self._pool.dismiss(worker)
        reason = f"a replica of `{self._deployment.plans[berth.stage].name}` does not load: {error}"
        tell(reason)
        if not isinstance(error, LostWorkerError) or berth.failures >= _PATIENCE:
            self._service.give_up(berth.stage, reason)
            berth.next_try = time.monotonic() + min(2**berth.failures, _LONGEST_PAUSE_SECONDS)

    def _fill(self) -> None:
        now = time.monotonic()
        # In this order, a replica that has just been lost is not mistaken for free workers.
        statuses = self._service.status()
        by_seat = {rank % self._pool.size: rank for rank in sorted(self._pool.present())}
        for stage, status in enumerate(statuses):
            own = [berth for berth in self._berths if berth.stage == stage]
            free = [berth for berth in own if not berth.loading and berth.mesh not in status.meshes]
            missing = status.wanted - (len(own) - len(free))
            for berth in own:
                mesh = [by_seat[seat] for seat in berth.seats if seat in by_seat]
                is_whole = len(mesh) == len(berth.seats)
                if berth not in free or is_whole:
                    berth.used_at = now
                if berth in free and is_whole and missing > 0 and now >= berth.next_try:
                    berth.mesh, missing = mesh, missing - 1
                    berth.loading = self._loaders.submit(self._load, stage, mesh)
            if now - max(berth.used_at for berth in own) > self._patience:
                name = self._deployment.plans[stage].name
                self._service.give_up(
                    stage, f"`{name}` has lost its workers, and no others have joined."
                )

    def _load(self, stage: int, mesh: list[int]) -> None:
        group = core.WorkerGroup(self._pool, core.Placement(mesh, core.Layout(len(mesh), 1, 1)))
        core.open_devices(group, self._devices.type, self._devices.kernels)
        self._service.add_replica(stage, self._deployment.load(self._pool, stage, mesh))
