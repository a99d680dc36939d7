"""Turns Ctrl-C and SIGTERM into a request to stop, which the run answers where it is safe."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from rollmesh.engine import core


class Stopped(KeyboardInterrupt):
    pass


def check_workers(pool: core.Pool) -> None:
    """A scheduler may send its SIGTERM to any of a job's processes."""
    if request := pool.stop_request():
        raise Stopped(request)


@contextlib.contextmanager
def deferred_signals(pool: core.Pool) -> Iterator[Callable[[], None]]:
    """Yields a function that raises Stopped after a signal. A second Ctrl-C is not put off."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise Stopped("interrupted")
        check_workers(pool)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
