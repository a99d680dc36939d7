"""The life of a worker that has a process of its own."""

import faulthandler
import os
import signal
import threading
import traceback
from collections.abc import Callable

import torch

from rollmesh._engine import core
from rollmesh.distributed import hardware, logs
from rollmesh.distributed.credentials import Ticket
from rollmesh.distributed.worker_hooks import Platform
from rollmesh.errors import LostWorkerError, WorkerError, tell
from rollmesh.system.version import __version__

_SIGNAL_SECONDS = 0.25  # Python's handlers run only between calls into the engine
_EXIT_SECONDS = 3  # from the job's end until SIGALRM


def rendezvous(ticket: Ticket) -> core.Rendezvous:
    return core.Rendezvous(
        host=ticket.host,
        port=ticket.port,
        workers=ticket.workers,
        token=ticket.token,
        version=f"Rollmesh {__version__} on torch {torch.__version__.partition('+')[0]}",
        interface=ticket.cluster.interface or "",
        # A successor's job is running, or has ended for good.
        join_timeout=ticket.cluster.timeout if ticket.predecessors else ticket.cluster.join_timeout,
        timeout=ticket.cluster.timeout,
    )


def team_key(seat: int) -> str:
    return f"team {seat}"


def run_member(ticket: Ticket, tell_seat: Callable[[int], None]) -> None:
    """Raises unless the job ends well. The process must then exit without cleaning up."""
    notes = hardware.notes(uses_gpus=ticket.uses_gpus)
    candidate = core.Candidate(ticket.ranks, ticket.generation, notes, ticket.predecessors)
    membership = core.Membership.join(rendezvous(ticket), candidate, lambda: None)
    tell_seat(membership.seat)
    logs.send_output(membership)
    faulthandler.enable()
    teams = [membership.get(team_key(seat)) for seat in range(ticket.workers) if ticket.lasts]
    share = hardware.find_share(membership, teams)
    cores = hardware.pin_to_cores(share)
    me = membership.members[membership.seat]
    gpu = hardware.find_gpus(membership)[membership.seat]
    print(
        f"{membership.name(membership.rank)} joined from {me.address}, on cores {cores}"
        + (f" and {gpu}" if gpu else "")
    )

    platform = Platform(share)
    worker = core.Worker(
        core.open_network_mailbox(membership, lambda: None, shares_memory=not ticket.lasts),
        membership,
        lambda store, index, size: platform.make_backend(membership, store, index, size),
    )
    signal.signal(signal.SIGTERM, lambda *_: worker.ask_to_stop("received SIGTERM"))
    # A call that is stuck with the GIL stops this thread too, so another waits without it.
    threading.Thread(target=worker.alarm_after_end, args=(_EXIT_SECONDS,), daemon=True).start()
    threading.Thread(target=_serve, args=(worker, platform), daemon=True).start()
    while (reason := worker.await_end(_SIGNAL_SECONDS)) is None:
        pass
    if reason:
        raise (LostWorkerError if ticket.lasts else WorkerError)(f"the job has ended: {reason}")


def _serve(worker: core.Worker, platform: Platform) -> None:
    try:
        platform.serve(worker)
    except BaseException:
        tell(traceback.format_exc())
        os._exit(1)  # its heartbeats would go on, and the controller would wait for ever
