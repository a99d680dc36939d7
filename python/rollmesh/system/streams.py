"""Keeps a failed print from killing the process, as when a reader like `head` has exited."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _TolerantStream:
    """Wraps a text stream, and discards all output once a write to it has failed."""

    def __init__(self, stream: TextIO, *, holds_results: bool) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._tolerating_errors():
            self._stream.write(text)
            if self._holds_results:
                self._stream.flush()  # at exit, it would be too late to report a failure
        return len(text)

    def flush(self) -> None:
        with self._tolerating_errors():
            self._stream.flush()

    @contextlib.contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _redirect_to_null(self._stream.fileno())
            # A closed pipe or terminal means that nobody wants the result. Any other error, such as
            # a full disk, loses a result that somebody expects.
            if self._holds_results and error.errno not in (errno.EPIPE, errno.EIO):
                raise SystemExit(f"error: stdout cannot be written: {error.strerror}.") from None


def _redirect_to_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def protect_output() -> None:
    """Makes stdout and stderr tolerate write errors from now on, and makes stdout UTF-8."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        # The stream was closed when the process started. Fill its descriptor, or the next file to
        # be opened would get that number and receive the output.
        if stream is None:
            _redirect_to_null(descriptor)
            stream = os.fdopen(descriptor, "w", closefd=False)
        if not isinstance(stream, _TolerantStream):
            if name == "stdout":  # stderr already escapes characters that it cannot encode
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            setattr(sys, name, _TolerantStream(stream, holds_results=name == "stdout"))


@contextlib.contextmanager
def surviving_stderr() -> Iterator[None]:
    """Makes stderr tolerate write errors within the block, for a run inside a user's program."""
    stream: Any = sys.stderr and _TolerantStream(sys.stderr, holds_results=False)
    with contextlib.redirect_stderr(stream):
        yield
