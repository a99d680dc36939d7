"""Ensures that no process which a user's function starts outlives its pool process or the run."""

import contextlib
import os
import signal
import time
from typing import NoReturn

from rollmesh.system import linux

_SIGNALS = {signal.SIGTERM, signal.SIGCHLD}
# multiprocessing's resource tracker gets a moment to remove leaked semaphores. It then exits by
# itself.
_TRACKER = "multiprocessing.resource_tracker"
_TRACKER_SECONDS = 1


def fork_under_reaper(parent: int, descriptor: int) -> None:
    """Forks, and returns only in the child, which alone keeps `descriptor` open.

    The original process becomes the reaper, and runs no user code. It kills all its descendants
    when the child ends, when `parent` dies or on SIGTERM. It adopts orphans, so a descendant cannot
    escape by starting a new session.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    linux.die_with_parent(parent, signal.SIGTERM)
    linux.adopt_orphans()
    reaper = os.getpid()
    if child := os.fork():
        os.close(descriptor)
        _supervise(child)
    os.setpgid(0, 0)  # so that a function which kills its own group spares the reaper
    linux.die_with_parent(reaper)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(child: int) -> NoReturn:
    while signal.sigwait(_SIGNALS) == signal.SIGCHLD and child not in _reap():
        pass
    deadline = time.monotonic() + _TRACKER_SECONDS
    while _has_children():
        _kill_descendants(spares_tracker=time.monotonic() < deadline)
        time.sleep(0.002)
        _reap()
    os._exit(0)


def _reap() -> list[int]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _kill_descendants(*, spares_tracker: bool) -> None:
    import psutil  # imported late, since most reapers have nothing to kill

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not (spares_tracker and _TRACKER in " ".join(process.cmdline())):
                process.kill()
