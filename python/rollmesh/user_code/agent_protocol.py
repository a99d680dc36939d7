"""The messages between an `AgentPool` and its processes, besides those of every pool.

A process that has loaded the agent sends `AgentTraits`. It then answers `RowsRequest`s and
`ForkRequest`s, until a `HostRequest` makes it a host, which runs the `Envelope`s of episodes.
"""

import mmap
import os
from dataclasses import dataclass

_SLOTS = 2**16


@dataclass(frozen=True)
class AgentTraits:
    is_async: bool
    can_fork: bool  # whether a forked copy of the process would work


@dataclass(frozen=True)
class RowsRequest:
    """Asks a library's environment for the rows of a split. The answer is a list or a Failure."""

    split: str


@dataclass(frozen=True)
class HostRequest:
    host: int  # the host's number, for `RunningMarks`


@dataclass(frozen=True)
class ForkRequest(HostRequest):
    """A socket follows it, for a forked process that becomes the host. The answer is its pid."""


@dataclass(frozen=True)
class Started:
    episode: int


@dataclass(frozen=True)
class Cancel:
    """Cancels an `async` episode. The host sends it back, which shows that it is not frozen."""

    episode: int


class RunningMarks:
    """Shared memory in which each host notes whose code it is running. That tells the pool which
    episode has killed or frozen a process that many share."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 8 * _SLOTS)
        self._episodes = memoryview(mmap.mmap(descriptor, 8 * _SLOTS)).cast("q")

    def write(self, host: int, episode: int) -> None:
        """Episodes are numbered from 1, and 0 stands for none."""
        self._episodes[host % _SLOTS] = episode

    def read(self, host: int) -> int:
        return self._episodes[host % _SLOTS]
