"""Keeps a server's worker slots filled while workers and hosts come and go.

A slot is a worker's original rank. Whichever worker replaces it inherits the slot, and has that
rank plus a multiple of the number of slots.
"""

import contextlib
import dataclasses
import time
from collections.abc import Collection

from rollmesh._engine import core
from rollmesh.distributed.ray_launcher import RayLauncher
from rollmesh.distributed.worker import STOPPING_KEY

# A slot that stays empty is offered again this often, in case a worker took it and then died.
_OFFER_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class ReplicaSlots:
    """The slots of one possible replica. They are fixed, so the user decides what runs where."""

    stage: int
    slots: range
    is_spare: bool  # whether the replica is beyond its stage's minimum


class ElasticSlots:
    """The controller's view of a server's slots. `ray` is set if it can start workers anywhere."""

    def __init__(
        self,
        membership: core.Membership,
        pool: core.WorkerPool,
        absent: Collection[int],
        ray: RayLauncher | None,
    ) -> None:
        """The job has formed without the workers of the slots `absent`."""
        self._membership, self._pool, self._ray = membership, pool, ray
        self._next_offers: dict[int, float] = {}  # by empty slot
        pool.isolate_failures()
        for slot in absent:
            pool.evict(slot)
        membership.allow_replacements()

    @property
    def remedy(self) -> str:
        """What the user can do about slots that stay empty."""
        if self._ray:
            return "See `ray status`, and add a node if the cluster has no room for them."
        return "Run the server's command again for each of them, on any host."

    def refresh(self) -> dict[int, int]:
        """Returns the rank of the worker in each filled slot, and lets new workers take the others.

        Call it several times a second.
        """
        ranks: dict[int, int] = {}
        for rank in sorted(self._pool.live_workers()):
            # A worker that was slow to join leaves an offer open, which a second one may take.
            if ranks.setdefault(rank % self._pool.size, rank) != rank:
                self._pool.evict(rank)
        now = time.monotonic()
        for slot in range(self._pool.size):
            if slot in ranks:
                self._next_offers.pop(slot, None)
            elif now >= self._next_offers.get(slot, now):
                self._membership.offer_slot(slot)
                self._next_offers[slot] = now + _OFFER_SECONDS
        return ranks

    def keep(self, replicas: Collection[range]) -> None:
        """Has Ray run the workers of these replicas and no others. Other launchers cannot."""
        if self._ray:
            self._ray.keep(replicas)

    def name(self, rank: int) -> str:
        return self._membership.name(rank)

    def announce_stop(self) -> None:
        """Tells workers that get SIGTERM together with the server to finish its open requests."""
        with contextlib.suppress(RuntimeError):  # torchrun's store may have ended already
            self._membership.add(STOPPING_KEY, 1)
