"""Keeps the event loop free while requests need the processor.

A thread does not do that by itself, since a call into C holds the GIL until it returns. So work on
the loop is cut into short turns, and work on a thread is made of calls whose inputs are bounded.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.005
_LARGE_BYTES = 2**18
# After each large body. In it the loop can serve a whole request without competing for the GIL.
_REST_SECONDS = 0.05
_SWITCH_SECONDS = 0.0005


def tune_interpreter() -> None:
    # The loop gives up the GIL in every system call, and would wait 5 ms to get it back.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # A full collection would stop the loop to walk all of torch's and transformers' objects.
    gc.freeze()


class TimeSlicer:
    """Gives all tasks that call `pause` one short turn between them, in each round of the loop."""

    def __init__(self) -> None:
        self._turn_ends: float | None = None
        self._line = asyncio.Lock()

    async def pause(self) -> None:
        """Returns at once while the turn lasts. Otherwise the callers go on in order."""
        if self._turn_ends is not None and time.monotonic() > self._turn_ends:
            async with self._line:
                await asyncio.sleep(0)
        if self._turn_ends is None:
            self._turn_ends = time.monotonic() + _TURN_SECONDS
            asyncio.get_running_loop().call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._turn_ends = None


class BodyExecutor:
    """The threads that work on requests' bodies. Small ones never wait behind large ones."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(1, "small bodies")
        self._large = ThreadPoolExecutor(1, "large bodies")

    async def run(self, work: Callable[[], T], size: int) -> T:
        if size < _LARGE_BYTES:
            return await asyncio.wrap_future(self._small.submit(work))
        result = self._large.submit(work)
        self._large.submit(time.sleep, _REST_SECONDS)
        return await asyncio.wrap_future(result)
