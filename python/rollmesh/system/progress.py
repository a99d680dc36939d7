"""Shows a run's progress, metrics and warnings on stderr."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollmesh.errors import printable
from rollmesh.system import metric_text
from rollmesh.system.time_left import Pace, format_duration

_BAR_WIDTH = 24


@dataclasses.dataclass
class _Bar:
    title: str
    pace: Pace
    fields: Sequence[str] = ()  # shown below the bar

    def __rich__(self) -> RenderableType:
        pace, left = self.pace, self.pace.seconds_left
        times = f"{format_duration(pace.seconds_spent)} so far"
        row = Table.grid(padding=(0, 2))
        row.add_column(no_wrap=True)
        row.add_column(max_width=_BAR_WIDTH)  # the only column that a narrow terminal shrinks
        row.add_column(no_wrap=True)
        row.add_row(
            Text(self.title, "bold"),
            ProgressBar(pace.total, pace.done),
            Text(
                f"{pace.done}/{pace.total}  {times}"
                + (f", {format_duration(left)} left" if left else "")
            ),
        )
        return Group(row, Columns(map(Text, self.fields), padding=(0, 2)))


class Progress:
    """Prints a line for each event.

    On a terminal, bars stay below the lines, and a step only updates its bar. The step's line is
    printed only if another line or the end of the bar follows it. In a notebook, a step's line
    replaces that of the step before, unless another line has come between them.
    """

    def __init__(self) -> None:
        self._console = console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        # With FORCE_COLOR, rich takes a log file for a terminal.
        self._is_live = console.is_interactive and console.file.isatty()
        self._bars: list[_Bar] = []
        self._held_line: str | None = None
        self._cell_line: Any = None  # IPython's handle on the last line, if that is a step's

    def say(self, text: str) -> None:
        self._print_held_line()
        self._console.print(printable(text))

    def warn(self, text: str) -> None:
        self._print_held_line()
        self._console.print(f"warning: {printable(text)}", style="yellow")

    @contextlib.contextmanager
    def bar(
        self, title: str, total: int, done: int = 0, forecast: Callable[[], float] | None = None
    ) -> Iterator[Callable[[int], None]]:
        """Shows a progress bar, and yields a function that advances it by a count.

        Bars may nest. `forecast` is that of `Pace`.
        """
        bar = _Bar(printable(title), Pace(total, done, forecast))
        is_outermost = not self._bars
        self._bars.append(bar)
        try:
            with self._draw_bars() if self._is_live and is_outermost else contextlib.nullcontext():
                yield bar.pace.advance
        finally:
            self._bars.pop()
            self._print_held_line()

    def show_step(self, metrics: Mapping[str, float]) -> None:
        """Shows a step that has just ended. The innermost bar must already have counted it."""
        bar, step = self._bars[-1], int(metrics["step"])
        steps = bar.pace.total
        left = bar.pace.seconds_left if step < steps else None
        bar.fields = metric_text.describe_step(metrics)
        self._held_line = "  ".join(
            [
                f"step {step:>{len(str(steps))}}/{steps}",
                *bar.fields,
                *([f"{format_duration(left)} left"] if left else []),
            ]
        )
        if self._console.is_jupyter:
            self._show_in_cell()
        elif not self._is_live:
            self._print_held_line()

    def show_evaluation(self, result: Mapping[str, Any]) -> None:
        self.say(f"held-out {metric_text.describe_evaluation(result)}")
        for part, metrics in metric_text.split_parts(result).items():
            self.say(f"  {part}: {metric_text.describe_evaluation(metrics)}")
        if result.get("unscored_samples"):
            self.warn(f"{result['unscored_samples']:,} held-out samples got no reward.")

    def _draw_bars(self) -> Live:
        return Live(
            get_renderable=lambda: Group(*self._bars),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            # What the user's code prints is moved above the bars, unless it goes to a file.
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )

    def _show_in_cell(self) -> None:
        output, self._held_line = {"text/plain": self._held_line}, None
        if self._cell_line:
            self._cell_line.update(output, raw=True)
        else:
            display = importlib.import_module("IPython.display").display
            self._cell_line = display(output, raw=True, display_id=True)

    def _print_held_line(self) -> None:
        line, self._held_line, self._cell_line = self._held_line, None, None
        if line:
            self._console.print(line)
