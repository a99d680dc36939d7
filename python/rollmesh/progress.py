"""What a run tells the user on stderr."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from rich import progress
from rich.console import Console

from rollmesh.job import Job

# Rounding alone keeps the sampler and the trainer well within these.
_ALARMING_GAP = {"float32": 0.01, "bfloat16": 1.0}


class Progress:
    """A line for each event, and on a terminal a bar under them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def say(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {text}", style="yellow")

    @contextlib.contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[[], None]]:
        """Yields the function that advances it by one."""
        with progress.Progress(
            progress.TextColumn(title),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        ) as display:
            task = display.add_task(title, total=total)
            yield lambda: display.advance(task)

    def show_job(self) -> None:
        job = self._job
        self.say(
            f"{job.recipe.model} in {job.dtype} on {job.kernels.device.type} ({job.kernels.name} "
            f"kernels), with at most {job.plan.peak_bytes / 2**30:.1f} GiB of tensors"
        )
        if any("\\n" in stop for stop in job.recipe.sampling.stop):
            self.warn('`sampling.stop` holds a backslash and an n. A newline is written "\\n".')
        for data in job.datasets:
            self.say(f"{data.path}: {len(data.rows):,} rows")
            if data.dropped:
                self.warn(
                    f"dropped {data.dropped:,} more, with prompts over {data.max_tokens} tokens"
                )

    def show_step(self, metrics: Mapping[str, float], steps: int) -> None:
        self.say(
            f"step {metrics['step']:>{len(str(steps))}}/{steps}  reward {metrics['reward']:.3f}  "
            f"loss {metrics['loss']:+.4f}  grad norm {metrics['grad_norm']:.3g}  "
            f"length {metrics['completion_tokens']:.1f}  {metrics['step_seconds']:.1f} s"
        )
        if metrics["unscored_samples"]:
            self.warn(f"{metrics['unscored_samples']} samples got no reward, and were left out")
        if metrics["skipped_updates"]:
            self.warn("a gradient was not finite, and was not applied. Try a lower optimizer.lr.")
        if not metrics["logprob_gap"] <= _ALARMING_GAP[self._job.dtype]:
            self.warn(
                f"the trainer's log-probabilities differ from the sampler's by up to "
                f"{metrics['logprob_gap']:.3g}, so training is off-policy. Try `dtype: float32`."
            )
