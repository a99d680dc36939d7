"""Keeps printing from ending a process, in any locale and after a reader like `head` exits."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Surviving:
    """A stream that drops its text from the first write that fails."""

    def __init__(self, stream: TextIO, *, holds_results: bool) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
            if self._holds_results:
                self._stream.flush()  # at exit, it would be too late to report a failure
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard(self._stream.fileno())
            # A result that nobody reads is no loss, but one that did not fit on the disk is.
            if self._holds_results and error.errno not in (errno.EPIPE, errno.EIO):
                raise SystemExit(f"error: stdout cannot be written: {error.strerror}.") from None


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def protect_output() -> None:
    """Covers stdout and stderr for the rest of the process."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:  # closed from the start, so the next file opened would take its place
            _discard(descriptor)
            stream = os.fdopen(descriptor, "w", closefd=False)
        if not isinstance(stream, _Surviving):
            if name == "stdout":  # stderr already escapes what its encoding lacks
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            setattr(sys, name, _Surviving(stream, holds_results=name == "stdout"))


@contextlib.contextmanager
def surviving_stderr() -> Iterator[None]:
    """Covers the progress of a run inside another's program."""
    stream: Any = sys.stderr and _Surviving(sys.stderr, holds_results=False)
    with contextlib.redirect_stderr(stream):
        yield
