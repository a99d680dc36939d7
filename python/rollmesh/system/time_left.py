"""Estimates when some work will end, and writes durations and rates as people do."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

MAX_HISTORY = 10_000
# Up to this many measurements, none is too old to count.
FEW = 8


def keep_recent(history: Sequence[T]) -> list[T]:
    """Returns the later half of a long history, and all of a short one."""
    return list(history)[-max(FEW, len(history) // 2) :]


def keep_steady(history: Sequence[T]) -> list[T]:
    """Like `keep_recent`, but leaves out the slow first entry unless it is the only one."""
    return keep_recent(list(history)[len(history) > 1 :])


class Pace:
    """Counts the work that is done, and counts down the time that is left.

    `forecast` returns the seconds left as of the latest advance. Without it, the pace of the steady
    advances is extrapolated.
    """

    def __init__(
        self,
        total: int,
        done: int,
        forecast: Callable[[], float] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.total = total
        self.done = done
        self._forecast = forecast
        self._clock = clock
        self._started = self._advanced = clock()
        # The seconds and the count of each advance.
        self._advances: collections.deque[tuple[float, int]] = collections.deque(maxlen=MAX_HISTORY)
        self._forecast_seconds = forecast() if forecast else None

    @property
    def seconds_spent(self) -> float:
        return self._clock() - self._started

    @property
    def seconds_left(self) -> float | None:
        """Counts down between advances. Without a forecast, it is None before the first."""
        left = self._forecast_seconds if self._forecast else self._extrapolate()
        return None if left is None else max(0, left - (self._clock() - self._advanced))

    def advance(self, count: int) -> None:
        now = self._clock()
        self.done += count
        self._advances.append((now - self._advanced, count))
        self._advanced = now
        if self._forecast:
            self._forecast_seconds = self._forecast()

    def _extrapolate(self) -> float | None:
        advances = keep_steady(self._advances)
        if not (count := sum(count for _, count in advances)):
            return None
        return sum(seconds for seconds, _ in advances) / count * (self.total - self.done)


def format_duration(seconds: float) -> str:
    """Returns, for example, `45 s`, `3 min 20 s`, `25 min`, `2 h 5 min` or `3 days 4 h`."""
    if round(seconds) < 600:
        counts, units = divmod(max(1, round(seconds)), 60), ("min", "s")
    elif round(seconds / 60) < 48 * 60:
        counts, units = divmod(round(seconds / 60), 60), ("h", "min")
    else:
        counts, units = divmod(round(seconds / 3600), 24), ("days", "h")
    return " ".join(f"{count:,} {unit}" for count, unit in zip(counts, units, strict=True) if count)


def format_seconds(seconds: float) -> str:
    """Like `format_duration`, but keeps the precision of a short time: `4.2 ms` or `27.2 s`."""
    if seconds >= 60:
        return format_duration(seconds)
    return f"{format_amount(seconds)} s" if seconds >= 0.1 else f"{format_amount(seconds * 1e3)} ms"


def format_amount(value: float) -> str:
    """Returns three significant digits without an exponent: `0.42`, `65,300` or `1.25 million`."""
    rounded = float(f"{value:.3g}")
    if rounded >= 1e6:
        return f"{format_amount(rounded / 1e6)} million"
    return f"{rounded:,.3f}".rstrip("0").rstrip(".")
