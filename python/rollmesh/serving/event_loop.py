"""Keeps the event loop responsive while requests do CPU-bound work.

Moving work to a thread is not enough, because a call into C holds the GIL until it returns. So work
on the loop is cut into short time slices, and work on a thread consists of calls whose inputs have
a bounded size.
"""

import asyncio
import atexit
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.005
_LARGE_BYTES = 2**18
# The thread for large bodies sleeps this long after each one, so that the event loop can serve a
# whole request without competing for the GIL.
_PAUSE_SECONDS = 0.05
_SWITCH_SECONDS = 0.0005


def tune_interpreter() -> None:
    # The event loop releases the GIL in every system call, and with Python's default interval it
    # would wait 5 ms to get the GIL back from a busy thread.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Exempt the objects that exist now from garbage collection, which would stall the loop while it
    # scans those of torch and transformers.
    gc.freeze()
    # transformers' model classes import Triton, which reports its frozen objects as leaks at exit.
    atexit.register(gc.unfreeze)


class TimeSlicer:
    """Makes all tasks that call `pause` share one short time slice per event loop iteration."""

    def __init__(self) -> None:
        self._slice_ends: float | None = None
        self._queue = asyncio.Lock()

    async def pause(self) -> None:
        """Yields to the event loop if the time slice is used up. Callers resume in FIFO order."""
        if self._slice_ends is not None and time.monotonic() > self._slice_ends:
            async with self._queue:
                await asyncio.sleep(0)
        if self._slice_ends is None:
            self._slice_ends = time.monotonic() + _SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._end_slice)

    def _end_slice(self) -> None:
        self._slice_ends = None


class BodyExecutor:
    """Processes request bodies on two threads, so small bodies never wait behind large ones."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(1, "small bodies")
        self._large = ThreadPoolExecutor(1, "large bodies")

    async def run(self, work: Callable[[], T], size: int) -> T:
        if size < _LARGE_BYTES:
            return await asyncio.wrap_future(self._small.submit(work))
        result = self._large.submit(work)
        self._large.submit(time.sleep, _PAUSE_SECONDS)
        return await asyncio.wrap_future(result)
