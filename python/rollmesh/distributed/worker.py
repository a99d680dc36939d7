"""Runs a worker process: joins the job, and serves the controller until the job ends."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable

import torch

from rollmesh._engine import core
from rollmesh.distributed import hardware, logs
from rollmesh.distributed.credentials import JobCredentials
from rollmesh.distributed.join_notice import JoinNotice
from rollmesh.distributed.worker_hooks import WorkerHooks, set_nccl_defaults
from rollmesh.errors import LostWorkerError, WorkerError, print_stderr
from rollmesh.system.version import __version__

# Python runs signal handlers only between calls into the engine, so waits are cut to this length.
_SIGNAL_SECONDS = 0.25
_EXIT_SECONDS = 3  # a worker that is still alive this long after its job ends gets SIGALRM
# A scheduler signals all of a job's processes at about the same time. A worker that may leave waits
# this long to learn whether its server is stopping too.
_LEAVE_SECONDS = 2
STOPPING_KEY = "server is stopping"


def rendezvous(credentials: JobCredentials) -> core.Rendezvous:
    return core.Rendezvous(
        host=credentials.host,
        port=credentials.port,
        workers=credentials.workers,
        token=credentials.token,
        version=f"Rollmesh {__version__} on torch {torch.__version__.partition('+')[0]}",
        interface=credentials.cluster.interface or "",
        join_timeout=credentials.cluster.join_timeout,
        timeout=credentials.cluster.timeout,
    )


def stage_key(slot: int) -> str:
    """Returns the rendezvous store's key for the stage that a server's slot belongs to."""
    return f"stage of slot {slot}"


def run_worker(credentials: JobCredentials, report_slot: Callable[[int], None]) -> None:
    """Runs the worker, and raises unless the job ends successfully or the worker leaves it.

    The caller must then use `os._exit`, because the worker's threads may be stuck.
    """
    metadata = hardware.describe_resources(uses_gpus=credentials.uses_gpus)
    request = core.JoinRequest(
        credentials.ranks, credentials.generation, metadata, credentials.restart_count
    )
    notice = JoinNotice(credentials, "the controller and the workers of")
    membership = core.Membership.join(rendezvous(credentials), request, notice.poll)
    notice.finish()
    report_slot(membership.original_rank)
    logs.send_output(membership)
    faulthandler.enable()
    slot_stages = [
        membership.get(stage_key(slot))
        for slot in range(credentials.workers)
        if credentials.is_elastic
    ]
    resources = hardware.find_resources(membership, slot_stages)
    cores = hardware.pin_to_cores(resources)
    gpu = hardware.find_gpus(membership)[membership.original_rank]
    print(
        f"{membership.name(membership.rank)} joined from {membership.address}, on cores {cores}"
        + (f" and {gpu}" if gpu else "")
    )

    set_nccl_defaults()
    hooks = WorkerHooks(resources)
    worker = core.Worker(
        core.open_network_mailbox(
            membership, lambda: None, shares_memory=not credentials.is_elastic
        ),
        membership,
        lambda store, index, size: hooks.make_backend(membership, store, index, size),
        lambda store, peer: hooks.make_link(membership, store, peer),
    )
    signalled_at: list[float] = []
    if credentials.may_leave:
        signal.signal(signal.SIGTERM, lambda *_: signalled_at.append(time.monotonic()))
    else:
        signal.signal(signal.SIGTERM, lambda *_: worker.request_stop("received SIGTERM"))
    # A stuck call that holds the GIL would block this thread too. So a watchdog thread, which does
    # not need the GIL, kills the process with SIGALRM after the job ends.
    threading.Thread(target=worker.alarm_after_end, args=(_EXIT_SECONDS,), daemon=True).start()
    threading.Thread(target=_serve, args=(worker, hooks), daemon=True).start()
    while (reason := worker.wait_for_job_end(_SIGNAL_SECONDS)) is None:
        is_due = signalled_at and time.monotonic() > signalled_at[0] + _LEAVE_SECONDS
        if is_due and not _is_server_stopping(membership):
            print(f"{membership.name(membership.rank)} was told to stop, and leaves the server")
            return
    if reason:
        # The controller has either ended the job and said why, or lost or dismissed this worker.
        can_rejoin = credentials.is_elastic and reason.startswith(membership.name(core.CONTROLLER))
        raise (LostWorkerError if can_rejoin else WorkerError)(f"the job has ended: {reason}")


def _is_server_stopping(membership: core.Membership) -> bool:
    with contextlib.suppress(RuntimeError):  # the store is out of reach
        return membership.add(STOPPING_KEY, 0) > 0
    return False


def _serve(worker: core.Worker, hooks: WorkerHooks) -> None:
    try:
        hooks.serve(worker)
    except BaseException:
        print_stderr(traceback.format_exc())
        # Exit, or heartbeats would continue and the controller would wait forever.
        os._exit(1)
