"""Starts the workers with the right launcher, and gives the controller a pool of them."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from rollmesh._engine import core
from rollmesh.config.recipe import Settings
from rollmesh.distributed import hardware, logs
from rollmesh.distributed.credentials import JobCredentials, new_token
from rollmesh.distributed.elastic_slots import ElasticSlots, ReplicaSlots
from rollmesh.distributed.join_notice import JoinNotice
from rollmesh.distributed.launch_env import LaunchEnv, is_launched_alone
from rollmesh.distributed.local_launcher import LocalLauncher
from rollmesh.distributed.ray_launcher import RayLauncher
from rollmesh.distributed.worker import rendezvous, stage_key
from rollmesh.distributed.worker_hooks import WorkerHooks
from rollmesh.errors import InputError, LostWorkerError, WorkerError


@dataclasses.dataclass(frozen=True)
class Workers:
    """The running workers of a job, as the controller sees them."""

    pool: core.WorkerPool
    _logs: logs.LogCollector | None = None
    check_host: Callable[[], None] = lambda: None
    """Raises if a local worker has failed and will not be replaced, or its parent has died."""
    gpus: Sequence[str | None] = ()
    """The UUID of each slot's GPU. It is empty if the only worker is a thread of this process."""
    slots: ElasticSlots | None = None
    """It is set if the job is a server."""

    def collect_logs(self, folder: logs.LogFolder | None) -> None:
        if self._logs:
            self._logs.start(folder)

    def require_own_gpus(self, groups: Iterable[Sequence[int]], setting: str) -> None:
        """Raises if two slots of a group share a GPU, because NCCL cannot connect such ranks.

        `setting` names the option that the error tells the user to lower.
        """
        for group in groups if self.gpus else ():
            gpus = [gpu for slot in group if (gpu := self.gpus[slot])]
            if len(set(gpus)) < len(gpus):
                raise InputError(
                    f"{setting} is {len(group)}, and each of those workers needs its own GPU, but "
                    f"they have {len(set(gpus))} between them. Lower it, or give them more GPUs."
                )


@contextlib.contextmanager
def open_workers(
    settings: Settings,
    launch_env: LaunchEnv | None,
    replicas: Sequence[ReplicaSlots] = (),
    preload: Sequence[str] = (),
) -> Iterator[Workers]:
    """Starts the workers, yields them once all have joined, and stops them afterwards.

    A server passes all its possible `replicas`. That makes the job elastic: a worker that is lost
    is replaced, and the job goes on. Ray starts the workers of spare replicas only on demand.
    """

    def complete(credentials: JobCredentials) -> JobCredentials:
        return dataclasses.replace(credentials, is_elastic=bool(replicas), preload=tuple(preload))

    with contextlib.ExitStack() as stack:
        launcher: LocalLauncher | RayLauncher
        absent: list[int] = []
        if launch_env:
            credentials = complete(launch_env.credentials)
            if launch_env.store_address:
                _serve_store(stack, launch_env.store_address, credentials.port)
            launcher = stack.enter_context(contextlib.closing(LocalLauncher([credentials])))
        elif settings.launcher == "ray":
            launcher = stack.enter_context(contextlib.closing(RayLauncher(settings)))
            count = _count_workers(settings, launcher.default_worker_count)
            credentials = complete(_open_job(stack, settings, launcher.address, count))
            absent = [slot for each in replicas if each.is_spare for slot in each.slots]
            groups = [each.slots for each in replicas if not each.is_spare]
            launcher.start(_for_each_rank(credentials), groups or [range(count)])
        else:
            takes_all_gpus = settings.device != "cpu" and not is_launched_alone()
            count = _count_workers(settings, torch.cuda.device_count() if takes_all_gpus else 1)
            if count == 1 and not replicas:
                yield stack.enter_context(open_thread_worker())
                return
            credentials = complete(_open_job(stack, settings, "127.0.0.1", count))
            launcher = stack.enter_context(
                contextlib.closing(LocalLauncher(_for_each_rank(credentials)))
            )
        yield stack.enter_context(_run_controller(credentials, launcher, replicas, absent))


@contextlib.contextmanager
def open_thread_worker() -> Iterator[Workers]:
    """Runs a single worker as a thread, which needs no port and no second import of torch."""
    theirs, ours = core.make_local_mailboxes(1)
    pool = core.WorkerPool(ours)
    hardware.choose_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    thread = threading.Thread(
        target=WorkerHooks(hardware.WorkerResources()).serve,
        args=(core.Worker(theirs),),
        daemon=True,
    )
    thread.start()
    try:
        yield Workers(pool)
    finally:
        pool.close("")  # an empty reason ends the job without an error
        thread.join()


def _count_workers(settings: Settings, default: int) -> int:
    needs = [
        1 + max(call.ranks) if call.ranks else call.least_workers
        for _, call in settings.placement
        if call
    ]
    return settings.workers or max(1, default, *needs)


def _serve_store(stack: contextlib.ExitStack, address: str, port: int) -> int:
    try:
        server = core.StoreServer(address, port)
    except InputError as error:
        raise InputError(
            f"{error} Start one process as rank 0, on the master's host, with a free MASTER_PORT."
        ) from None
    return stack.enter_context(contextlib.closing(server)).port


def _open_job(
    stack: contextlib.ExitStack, settings: Settings, address: str, count: int
) -> JobCredentials:
    cluster = settings.cluster
    if settings.launcher != "ray":
        cluster = cluster.model_copy(update={"interface": None})  # loopback only
    port = _serve_store(stack, address, 0)
    return JobCredentials(address, port, count, new_token(), cluster, settings.device != "cpu")


def _for_each_rank(credentials: JobCredentials) -> list[JobCredentials]:
    return [dataclasses.replace(credentials, ranks=(rank,)) for rank in range(credentials.workers)]


def _form_job(
    credentials: JobCredentials, check: Callable[[], None], absent: Sequence[int]
) -> core.Membership:
    """Waits until the workers of all slots except `absent` have joined."""
    job, notice = rendezvous(credentials), JoinNotice(credentials, "the other ranks of")

    def poll() -> None:
        check()
        if credentials.ranks:  # an outside launcher has started this process, and the others
            notice.poll()

    with ThreadPoolExecutor(1) as thread:
        if absent:
            metadata = hardware.describe_resources(uses_gpus=False)
            request = core.JoinRequest(absent, credentials.generation, metadata)
            thread.submit(core.Membership.join_as_absent, job, request)
        membership = core.Membership.start_as_controller(job, poll)
    notice.finish()
    return membership


@contextlib.contextmanager
def _run_controller(
    credentials: JobCredentials,
    launcher: LocalLauncher | RayLauncher,
    replicas: Sequence[ReplicaSlots],
    absent: Sequence[int],
) -> Iterator[Workers]:
    membership = _form_job(credentials, launcher.check, absent)
    for replica in replicas:
        for slot in replica.slots:
            membership.set(stage_key(slot), replica.stage)
    with contextlib.closing(logs.LogCollector(membership)) as collector:
        pool = core.WorkerPool(
            core.open_network_mailbox(
                membership, launcher.check, shares_memory=not credentials.is_elastic
            )
        )
        try:
            check_host = launcher.check if isinstance(launcher, LocalLauncher) else lambda: None
            ray = launcher if isinstance(launcher, RayLauncher) else None
            slots = ElasticSlots(membership, pool, absent, ray) if replicas else None
            yield Workers(pool, collector, check_host, hardware.find_gpus(membership), slots)
        except BaseException as error:
            pool.close(str(error) or type(error).__name__)
            if not isinstance(error, WorkerError):
                raise
            hint = [f"Workers' logs are in {collector.folder}."] if collector.folder else []
            deaths = launcher.deaths()
            kind = LostWorkerError if deaths or isinstance(error, LostWorkerError) else WorkerError
            raise kind(" ".join([str(error), *deaths, *hint])) from None
        pool.close("")
