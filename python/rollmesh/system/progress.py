"""Shows a run's progress, metrics and warnings on stderr."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from rollmesh.errors import printable

_METRIC_FORMATS = {
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "accuracy": "accuracy {:.2f}",
    "critic/loss": "value loss {:.3g}",
    "grad_norm": "grad norm {:.3g}",
    "completion_tokens": "length {:.1f}",
    "step_seconds": "{:.1f} s",
}


class Progress:
    """Prints a line for each event. On a terminal, it also shows progress bars below the lines."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {printable(text)}", style="yellow")

    @contextlib.contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Shows a progress bar, and yields a function that advances it by a count.

        Bars may nest.
        """
        task = self._display.add_task(printable(title), total=total, completed=done)
        self._display.start()
        try:
            yield lambda count: self._display.advance(task, count)
        finally:
            self._display.remove_task(task)
            if not self._display.tasks and not self._display.disable:
                self._display.stop()

    def show_step(self, metrics: Mapping[str, float], steps: int) -> None:
        parts = [
            template.format(metrics[key])
            for key, template in _METRIC_FORMATS.items()
            if key in metrics
        ]
        self.say("  ".join([f"step {metrics['step']:>{len(str(steps))}}/{steps}", *parts]))

    def show_evaluation(self, result: Mapping[str, Any]) -> None:
        parts = [
            f"{key} {result[key]:.3f}" for key in ("reward", "loss", "accuracy") if key in result
        ]
        interval = result.get("reward_interval")
        spread = f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
        self.say(f"held-out {', '.join(parts)}{spread}, over {result['rows']:,} rows")
        if result.get("unscored_samples"):
            self.warn(f"{result['unscored_samples']:,} held-out samples got no reward.")
