"""Estimates when some work will end, and writes durations as people do."""

import collections
import time
from collections.abc import Callable

_MAX_MARKS = 10_000


class Pace:
    """Counts the work that is done, and extrapolates from its later half.

    That leaves out a slow start, but includes pauses that recur, such as evaluations.
    """

    def __init__(self, total: int, done: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = total
        self.done = self._done_at_start = done
        self._clock = clock
        self._started = clock()
        self._marks = collections.deque([(self._started, done)], maxlen=_MAX_MARKS)
        self._end: float | None = None

    @property
    def seconds_spent(self) -> float:
        return self._clock() - self._started

    @property
    def seconds_left(self) -> float | None:
        """Counts down between advances. It is None before the first."""
        return None if self._end is None else max(0, self._end - self._clock())

    def advance(self, count: int) -> None:
        self.done += count
        halfway = (self._done_at_start + self.done) / 2
        while len(self._marks) > 1 and self._marks[1][1] <= halfway:
            self._marks.popleft()
        now, left = self._clock(), self.estimate(self.done)
        self._end = None if left is None else now + left
        self._marks.append((now, self.done))

    def estimate(self, done: int) -> float | None:
        """Returns the seconds left if the count has just reached `done`."""
        then, done_then = self._marks[0]
        if done <= done_then:
            return None
        return (self._clock() - then) / (done - done_then) * (self.total - done)


def format_duration(seconds: float) -> str:
    """Returns, for example, `45 s`, `3 min 20 s`, `25 min`, `2 h 5 min` or `3 days 4 h`."""
    if round(seconds) < 600:
        counts, units = divmod(max(1, round(seconds)), 60), ("min", "s")
    elif round(seconds / 60) < 48 * 60:
        counts, units = divmod(round(seconds / 60), 60), ("h", "min")
    else:
        counts, units = divmod(round(seconds / 3600), 24), ("days", "h")
    return " ".join(f"{count} {unit}" for count, unit in zip(counts, units, strict=True) if count)
