"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, which the run handles at a safe
point."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from rollmesh._engine import core
from rollmesh.errors import WorkerError

_TWICE = "interrupted twice, so nothing more is saved."


class StopRequested(KeyboardInterrupt):
    pass


def check_workers(pool: core.WorkerPool) -> None:
    """Raises StopRequested if a worker has received SIGTERM, which a cluster scheduler may send to
    any of a job's processes."""
    if request := pool.stop_request():
        raise StopRequested(request)


@contextlib.contextmanager
def deferred_signals(pool: core.WorkerPool) -> Iterator[Callable[[], None]]:
    """Yields a function that raises StopRequested after a signal. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt(_TWICE)
        received.append(number)

    def check() -> None:
        if received:
            raise StopRequested("interrupted")
        check_workers(pool)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)):
                stack.callback(signal.signal, number, signal.signal(number, note))
            stack.enter_context(_abandoning_at_second_ctrl_c(pool))
        try:
            yield check
        except WorkerError as error:
            # A run that was asked to stop must not be restarted on new workers.
            if received or pool.stop_request():
                raise StopRequested(f"the run was stopped, and then failed: {error}") from None
            raise


@contextlib.contextmanager
def _abandoning_at_second_ctrl_c(pool: core.WorkerPool) -> Iterator[None]:
    """Watches for a second Ctrl-C on another thread, since Python's signal handlers cannot run
    while the main thread waits for a frozen worker."""
    reader, writer = socket.socketpair()

    def watch() -> None:
        count = 0
        while numbers := reader.recv(64):
            count += numbers.count(signal.SIGINT)
            if count >= 2:
                pool.abort(_TWICE)

    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno())
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.shutdown(socket.SHUT_WR)
        watcher.join()
        reader.close()
        writer.close()
