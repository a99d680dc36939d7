"""Wraps the `prctl` calls with which a Linux process changes its own attributes."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Asks the kernel to send this process the signal `by` when its parent thread ends.

    It exits at once if the process `parent` has already died.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process a subreaper: orphaned descendants become its children, not init's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def name_process(name: str) -> None:
    """Sets the name that `ps` and `pgrep` show. Linux keeps only the first 15 bytes."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())
