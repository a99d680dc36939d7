"""Gives the controller its pool of workers, and ends them with it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from rollmesh._engine import core
from rollmesh.config.recipe import Settings
from rollmesh.distributed import hardware, logs
from rollmesh.distributed.credentials import Ticket, new_token
from rollmesh.distributed.launch_env import Seat, is_launched_alone
from rollmesh.distributed.local_launcher import Processes
from rollmesh.distributed.ray_launcher import RayCluster
from rollmesh.distributed.worker import rendezvous, team_key
from rollmesh.distributed.worker_hooks import Platform
from rollmesh.errors import InputError, LostWorkerError, WorkerError


@dataclasses.dataclass(frozen=True)
class Workers:
    pool: core.Pool
    _logs: logs.Collector | None = None
    check_host: Callable[[], None] = lambda: None
    """Raises if this host can start no more workers."""
    gpus: Sequence[str | None] = ()
    """The UUID of each seat's GPU. It is empty for a lone worker that is a thread."""

    def collect_logs(self, folder: logs.LogFolder | None) -> None:
        if self._logs:
            self._logs.start(folder)

    def require_own_gpus(self, groups: Iterable[Sequence[int]], setting: str) -> None:
        """Refuses a group of seats in which two share a GPU, since NCCL cannot connect those.
        `setting` is what the user lowers to make the groups smaller."""
        for group in groups if self.gpus else ():
            gpus = [gpu for seat in group if (gpu := self.gpus[seat])]
            if len(set(gpus)) < len(gpus):
                raise InputError(
                    f"{setting} is {len(group)}, and each of those workers needs its own GPU, but "
                    f"they have {len(set(gpus))} between them. Lower it, or give them more GPUs."
                )


@contextlib.contextmanager
def open_workers(
    settings: Settings, seat: Seat | None, teams: Sequence[int] = (), preload: Sequence[str] = ()
) -> Iterator[Workers]:
    """With `teams`, the stage of each seat, it is a server's job, and outlives its workers."""

    def complete(ticket: Ticket) -> Ticket:
        return dataclasses.replace(ticket, lasts=bool(teams), preload=tuple(preload))

    with contextlib.ExitStack() as stack:
        launcher: Processes | RayCluster
        if seat:
            ticket = complete(seat.ticket)
            if seat.store_address:
                _serve_store(stack, seat.store_address, ticket.port)
            launcher = stack.enter_context(contextlib.closing(Processes([ticket])))
        elif settings.launcher == "ray":
            launcher = stack.enter_context(contextlib.closing(RayCluster(settings)))
            count = _count_workers(settings, launcher.natural_workers)
            ticket = complete(_open_job(stack, settings, launcher.address, count))
            launcher.start(_for_each_rank(ticket))
        else:
            takes_all_gpus = settings.device != "cpu" and not is_launched_alone()
            count = _count_workers(settings, torch.cuda.device_count() if takes_all_gpus else 1)
            if count == 1 and not teams:
                yield stack.enter_context(open_thread())
                return
            ticket = complete(_open_job(stack, settings, "127.0.0.1", count))
            launcher = stack.enter_context(contextlib.closing(Processes(_for_each_rank(ticket))))
        yield stack.enter_context(_lead(ticket, launcher, teams))


@contextlib.contextmanager
def open_thread() -> Iterator[Workers]:
    """One worker needs no process, no port and no second copy of torch."""
    theirs, ours = core.make_local_mailboxes(1)
    pool = core.Pool(ours)
    thread = threading.Thread(
        target=Platform(hardware.Share()).serve, args=(core.Worker(theirs),), daemon=True
    )
    thread.start()
    try:
        yield Workers(pool)
    finally:
        pool.close("")
        thread.join()


def _count_workers(settings: Settings, natural: int) -> int:
    needs = [
        1 + max(call.ranks) if call.ranks else call.replica_size
        for _, call in settings.placement
        if call
    ]
    return settings.workers or max(1, natural, *needs)


def _serve_store(stack: contextlib.ExitStack, address: str, port: int) -> int:
    try:
        server = core.Server(address, port)
    except InputError as error:
        raise InputError(
            f"{error} Start one process as rank 0, on the master's host, with a free MASTER_PORT."
        ) from None
    return stack.enter_context(contextlib.closing(server)).port


def _open_job(stack: contextlib.ExitStack, settings: Settings, address: str, count: int) -> Ticket:
    cluster = settings.cluster
    if settings.launcher != "ray":
        cluster = cluster.model_copy(update={"interface": None})  # loopback only
    port = _serve_store(stack, address, 0)
    return Ticket(address, port, count, new_token(), cluster, settings.device != "cpu")


def _for_each_rank(ticket: Ticket) -> list[Ticket]:
    return [dataclasses.replace(ticket, ranks=(rank,)) for rank in range(ticket.workers)]


@contextlib.contextmanager
def _lead(
    ticket: Ticket, launcher: Processes | RayCluster, teams: Sequence[int]
) -> Iterator[Workers]:
    membership = core.Membership.lead(rendezvous(ticket), launcher.check)
    for seat, team in enumerate(teams):
        membership.set(team_key(seat), team)
    with contextlib.closing(logs.Collector(membership)) as collector:
        pool = core.Pool(
            core.open_network_mailbox(membership, launcher.check, shares_memory=not ticket.lasts)
        )
        try:
            check_host = launcher.check if isinstance(launcher, Processes) else lambda: None
            yield Workers(pool, collector, check_host, hardware.find_gpus(membership))
        except BaseException as error:
            pool.close(str(error) or type(error).__name__)
            if not isinstance(error, WorkerError):
                raise
            hint = [f"Workers' logs are in {collector.folder}."] if collector.folder else []
            deaths = launcher.deaths()
            kind = LostWorkerError if deaths or isinstance(error, LostWorkerError) else WorkerError
            raise kind(" ".join([str(error), *deaths, *hint])) from None
        pool.close("")
