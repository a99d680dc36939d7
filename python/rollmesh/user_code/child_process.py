"""Starts and ends the processes that run users' code."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

import psutil

IMPORT_SECONDS = 600
EXIT_SECONDS = 5
# A process that hosts episodes answers for their time-outs itself. If it is silent for this much
# longer, a call has frozen its interpreter.
FROZEN_SECONDS = 3
_KILL_SECONDS = 10


def start_process(descriptors: Sequence[int] = ()) -> tuple[psutil.Process, Connection]:
    """Starts `user_code.worker`, which also inherits `descriptors`."""
    ours, theirs = Pipe()
    with theirs:
        arguments = [str(os.getpid()), str(theirs.fileno())]
        process = psutil.Popen(
            [sys.executable, "-P", "-u", "-m", "rollmesh.user_code.worker", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[theirs.fileno(), *descriptors],
            # Ctrl-C must not reach this process, since the run decides when to end it.
            start_new_session=True,
        )
    return process, ours


def end_process(process: psutil.Process, grace: float = 0) -> None:
    """Waits up to `grace` seconds for the process to exit, and then kills it with all that it has
    started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        # On SIGTERM, the reaper kills all its descendants.
        for seconds, escalate in ((grace, process.terminate), (_KILL_SECONDS, process.kill)):
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(max(0, seconds))
                return
            escalate()
        process.wait()


def terminate(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
