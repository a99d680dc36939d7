"""Forks and watches a host's workers. It imports torch once, so they share that memory."""

import ctypes
import dataclasses
import importlib
import json
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

import psutil

from rollmesh.distributed.credentials import JobCredentials
from rollmesh.distributed.local_launcher import CREDENTIALS_LIST, KILL_WORKERS
from rollmesh.errors import InputError, LostWorkerError, WorkerError, print_stderr
from rollmesh.system import linux

Report = Callable[[str, str], None]
Run = Callable[[JobCredentials, Callable[[int], None]], None]

_WANTS_RESTART = 75  # the exit status with which a worker asks to be replaced
_SHORT_LIFE_SECONDS = 1
_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 4


class _WorkerSlot:
    """One worker's place in the job. In an elastic job, a replacement worker inherits it."""

    def __init__(self, credentials: JobCredentials) -> None:
        self.credentials = credentials
        # The worker writes its slot number into this shared memory once it has joined the job.
        self.rank = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
        self.rank.value = -1
        self.stopped_seconds = 0
        self.backoff = 0.0
        self._started_at = 0.0

    @property
    def is_restartable(self) -> bool:
        return self.credentials.is_elastic and self.rank.value >= 0

    def prepare_restart(self) -> "_WorkerSlot":
        self.credentials = dataclasses.replace(
            self.credentials,
            ranks=(self.rank.value,),
            restart_count=self.credentials.restart_count + 1,
        )
        self.stopped_seconds = 0
        # Back off after a worker that died quickly: the cause, such as a missing controller, is
        # likely to kill the next one too.
        was_short = time.monotonic() - self._started_at - self.backoff < _SHORT_LIFE_SECONDS
        longer = min(2 * self.backoff or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        self.backoff = longer if was_short else 0
        self._started_at = time.monotonic()
        return self


def main() -> None:
    linux.die_with_parent(int(sys.argv[1]))
    linux.name_process("rollmesh-parent")
    for number in (signal.SIGINT, signal.SIGHUP):  # the controller handles these signals
        signal.signal(number, signal.SIG_IGN)
    all_credentials = CREDENTIALS_LIST.validate_json(sys.stdin.buffer.read())
    reports = os.dup(1)
    os.dup2(2, 1)

    def report(kind: str, text: str) -> None:
        os.write(reports, f"{json.dumps({'kind': kind, 'text': text[:2000]})}\n".encode())

    from rollmesh.distributed.worker import run_worker

    for module in all_credentials[0].preload:
        importlib.import_module(module)
    _watch(run_worker, [_WorkerSlot(credentials) for credentials in all_credentials], report)


def _fork(run: Run, slot: _WorkerSlot, report: Report) -> int:
    parent = os.getpid()
    if child := os.fork():
        return child
    status = 0
    try:
        for number in (signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        linux.die_with_parent(parent)
        time.sleep(slot.backoff)
        linux.name_process("rollmesh-worker")
        run(slot.credentials, lambda rank: setattr(slot.rank, "value", rank))
    except (InputError, WorkerError) as error:
        if isinstance(error, LostWorkerError) and slot.is_restartable:
            status = _WANTS_RESTART
        else:
            report("input" if isinstance(error, InputError) else "failure", str(error))
    except BaseException as error:
        report("failure", f"a worker failed with {error!r}")
        print_stderr(traceback.format_exc())
    finally:
        # Skip cleanup, which would wait forever for a thread that is stuck in a collective.
        os._exit(status)


def _watch(run: Run, slots: list[_WorkerSlot], report: Report) -> None:
    children = {_fork(run, slot, report): slot for slot in slots}
    is_closing = is_leaving = False

    def forward_signal(number: int, _: object) -> None:
        nonlocal is_closing, is_leaving
        is_closing |= number == KILL_WORKERS
        is_leaving = slots[0].credentials.may_leave
        for child in children:
            os.kill(child, signal.SIGKILL if is_closing else number)

    signal.signal(signal.SIGTERM, forward_signal)
    signal.signal(KILL_WORKERS, forward_signal)
    if slots[0].credentials.is_elastic:
        signal.signal(signal.SIGALRM, lambda *_: _kill_frozen(children))
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
    while children:
        # WNOWAIT leaves the child a zombie until it is out of `children`, so the signal handlers
        # can never kill an unrelated process that has reused its pid.
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        slot = children.pop(ended.si_pid)
        status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        if not status or is_closing or is_leaving:
            continue
        if not slot.is_restartable:
            report("death", _describe_death(ended.si_pid, status))
            continue
        if status != _WANTS_RESTART:
            print(_describe_death(ended.si_pid, status), file=sys.stderr)
        children[_fork(run, slot.prepare_restart(), report)] = slot
        if is_closing or is_leaving:
            forward_signal(KILL_WORKERS, None)
    os._exit(0)  # a normal exit spends half a second unloading torch


def _kill_frozen(children: dict[int, _WorkerSlot]) -> None:
    """Kills workers that have been stopped for longer than the heartbeat timeout.

    It is called once a second. The controller has already given up on such a worker, which would
    otherwise keep its memory.
    """
    for child, slot in children.items():
        is_stopped = psutil.Process(child).status() == psutil.STATUS_STOPPED
        slot.stopped_seconds = slot.stopped_seconds + 1 if is_stopped else 0
        if slot.stopped_seconds > slot.credentials.cluster.timeout + 1:
            os.kill(child, signal.SIGKILL)


def _describe_death(process: int, status: int) -> str:
    if status > 0:
        return f"Process {process} exited with status {status}."
    hint = ", as processes are when memory runs out" if status == -signal.SIGKILL else ""
    return f"Process {process} was killed by {signal.Signals(-status).name}{hint}."


if __name__ == "__main__":
    main()
