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
from rollmesh.distributed.credentials import JobCredentials
from rollmesh.distributed.worker_hooks import WorkerHooks
from rollmesh.errors import LostWorkerError, WorkerError, print_stderr
from rollmesh.system.version import __version__

_SIGNAL_SECONDS = 0.25  # Python's handlers run only between calls into the engine
_EXIT_SECONDS = 3  # from the job's end until SIGALRM


def rendezvous(credentials: JobCredentials) -> core.Rendezvous:
    return core.Rendezvous(
        host=credentials.host,
        port=credentials.port,
        workers=credentials.workers,
        token=credentials.token,
        version=f"Rollmesh {__version__} on torch {torch.__version__.partition('+')[0]}",
        interface=credentials.cluster.interface or "",
        # A successor's job is running, or has ended for good.
        join_timeout=credentials.cluster.timeout
        if credentials.restart_count
        else credentials.cluster.join_timeout,
        timeout=credentials.cluster.timeout,
    )


def stage_key(slot: int) -> str:
    return f"stage of slot {slot}"


def run_worker(credentials: JobCredentials, report_slot: Callable[[int], None]) -> None:
    """Raises unless the job ends well. The process must then exit without cleaning up."""
    notes = hardware.describe_resources(uses_gpus=credentials.uses_gpus)
    candidate = core.Candidate(
        credentials.ranks, credentials.generation, notes, credentials.restart_count
    )
    membership = core.Membership.join(rendezvous(credentials), candidate, lambda: None)
    report_slot(membership.seat)
    logs.send_output(membership)
    faulthandler.enable()
    slot_stages = [
        membership.get(stage_key(slot))
        for slot in range(credentials.workers)
        if credentials.is_elastic
    ]
    resources = hardware.find_resources(membership, slot_stages)
    cores = hardware.pin_to_cores(resources)
    me = membership.members[membership.seat]
    gpu = hardware.find_gpus(membership)[membership.seat]
    print(
        f"{membership.name(membership.rank)} joined from {me.address}, on cores {cores}"
        + (f" and {gpu}" if gpu else "")
    )

    hooks = WorkerHooks(resources)
    worker = core.Worker(
        core.open_network_mailbox(
            membership, lambda: None, shares_memory=not credentials.is_elastic
        ),
        membership,
        lambda store, index, size: hooks.make_backend(membership, store, index, size),
    )
    signal.signal(signal.SIGTERM, lambda *_: worker.ask_to_stop("received SIGTERM"))
    # A call that is stuck with the GIL stops this thread too, so another waits without it.
    threading.Thread(target=worker.alarm_after_end, args=(_EXIT_SECONDS,), daemon=True).start()
    threading.Thread(target=_serve, args=(worker, hooks), daemon=True).start()
    while (reason := worker.await_end(_SIGNAL_SECONDS)) is None:
        pass
    if reason:
        raise (LostWorkerError if credentials.is_elastic else WorkerError)(
            f"the job has ended: {reason}"
        )


def _serve(worker: core.Worker, hooks: WorkerHooks) -> None:
    try:
        hooks.serve(worker)
    except BaseException:
        print_stderr(traceback.format_exc())
        os._exit(1)  # its heartbeats would go on, and the controller would wait for ever
