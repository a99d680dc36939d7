"""Interrupts a synchronous call on the main thread when its time is up."""

import contextlib
import ctypes
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

# SIGALRM is left to the user's code, since Math-Verify sets and cancels alarms. SIGURG is rarely
# used, and is ignored by default.
_SIGNAL = signal.SIGURG
# A bare `except:` swallows the interruption, so it is repeated.
_REPEAT_SECONDS = 1
_LONGEST_SECONDS = 10**9
_SIGEV_THREAD_ID = 4
_LIBRT = ctypes.CDLL("librt.so.1", use_errno=True)


class Overdue(BaseException):
    """A call has exceeded its time limit. `except Exception` in the user's code lets this pass."""


def call_with_limit(function: Callable[[], T], seconds: float) -> T:
    """Raises Overdue inside the call when its time is up, and again if it then returns.

    Other threads than the main one cannot handle signals, so there the call has no limit.
    """
    if threading.current_thread() is not threading.main_thread():
        return function()
    deadline = time.monotonic() + seconds
    is_running, is_overdue = True, False

    def interrupt(*_: object) -> None:
        nonlocal is_overdue
        if is_running and time.monotonic() >= deadline:
            is_overdue = True
            raise Overdue

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, interrupt) or signal.SIG_DFL)
        stack.enter_context(_signalling_after(min(seconds, _LONGEST_SECONDS)))
        try:
            result = function()
        finally:
            is_running = False
    if is_overdue:
        raise Overdue
    return result


@contextlib.contextmanager
def _signalling_after(seconds: float) -> Iterator[None]:
    """Has a POSIX timer signal this thread. A watching thread could not, since a runaway regular
    expression holds the GIL."""
    sigevent = struct.pack("Piii", 0, _SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
    itimerspec = struct.pack("4l", _REPEAT_SECONDS, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    timer = ctypes.c_void_p()
    if _LIBRT.timer_create(time.CLOCK_MONOTONIC, sigevent.ljust(64, b"\0"), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "no timer can be made for a function's time limit")
    try:
        _LIBRT.timer_settime(timer, 0, itimerspec, None)
        yield
    finally:
        _LIBRT.timer_delete(timer)
