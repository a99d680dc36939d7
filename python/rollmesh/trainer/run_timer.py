"""Times a run as it goes, and keeps its forecast up to date."""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from rollmesh._engine import core
from rollmesh.planning.measurements import StepWork
from rollmesh.planning.plan_summary import describe_total
from rollmesh.planning.profiler import SETTLING_STEPS, Profiler, TimedStep
from rollmesh.planning.run_forecast import RunForecast
from rollmesh.planning.run_shape import RunShape
from rollmesh.planning.step_model import StepModel
from rollmesh.system import files
from rollmesh.system.time_left import format_duration
from rollmesh.trainer.algorithms.base import Algorithm
from rollmesh.trainer.ownership import OwnedFiles

# The forecast is renewed whenever the timed steps have grown by this share. On many workers, that
# takes the planner about a second.
_RENEWAL_SHARE = 1 / 8
# The disk is probed if the run saves at least the first of these sizes, with at most the second.
_MIN_PROBE_BYTES = 2**23
_MAX_PROBE_BYTES = 2**26
_PROBE_BLOCK_BYTES = 2**20


class RunTimer:
    def __init__(self, algorithm: Algorithm[Any], started: float) -> None:
        """`started` is the `time.monotonic()` at which this start of the run began."""
        job, recipe = algorithm.job, algorithm.recipe
        self.shape = shape = RunShape(job, recipe, algorithm.data)
        self.model = StepModel(job, recipe, shape.rows, shape.batch_fill)
        self.measurements = job.measurements
        self.forecast = RunForecast(self.model, shape, self.measurements)
        self._profiler = Profiler(self.model, shape, job.measurements)
        self._started = self._step_started = started
        self._earlier_seconds = 0.0
        self._step = self._first_step = self._renewal_step = 0
        self._is_wrapped_up = False

    @property
    def is_settled(self) -> bool:
        """Whether the forecast rests on enough steps under the present placement."""
        return len(self._profiler.steps) >= SETTLING_STEPS

    @property
    def has_just_settled(self) -> bool:
        return self._step - self._first_step == SETTLING_STEPS

    @property
    def seconds_left(self) -> float:
        """The time left as of the end of the last step, or of `begin` or `wrap_up`."""
        left = self.forecast.seconds_left(self._step, is_wrapped_up=self._is_wrapped_up)
        is_cold = not self._profiler.steps and self._step < self.shape.steps
        return left + (self.forecast.warmup_seconds if is_cold else 0)

    @property
    def _seconds_spent(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def begin(self, step: int, owned: OwnedFiles, scoring_seconds: float) -> None:
        """Is called once the models are loaded. `scoring_seconds` is the part of the time so far
        that depends on the run's length."""
        self._step = self._first_step = step
        self._is_wrapped_up = step > 0
        if earlier := self.measurements:
            self._earlier_seconds = earlier.seconds * min(1, step / earlier.step)
        size = max(self.shape.checkpoint_bytes, self.shape.result_bytes)
        if size >= _MIN_PROBE_BYTES and step < self.shape.steps:
            self._profiler.probed_bytes_per_second = _probe_disk(owned, size)
        self._step_started = time.monotonic()
        self._profiler.start_seconds = self._step_started - self._started - scoring_seconds
        self._renew()

    def end_step(self, record: core.StepRecord, metrics: Mapping[str, float]) -> None:
        now, steps = time.monotonic(), self._profiler.steps
        steps.append(
            TimedStep(
                self._measure_work(record),
                now - self._step_started,
                record.metrics.get("generate_seconds", 0),
                record.metrics["train_seconds"],
                metrics.get("flat_groups"),
            )
        )
        self._step, self._step_started, self._is_wrapped_up = record.step, now, False
        if self._step >= self._renewal_step:
            self._renew()

    def wrap_up(self) -> None:
        """Notes that the last step's checkpoint and evaluation are done."""
        self._is_wrapped_up = True

    @contextlib.contextmanager
    def timing(self, part: Literal["evaluation", "checkpoint", "finish", "move"]) -> Iterator[None]:
        """Times something that happens between steps."""
        started, profiler = time.monotonic(), self._profiler
        yield
        seconds = time.monotonic() - started
        self._step_started += seconds
        match part:
            case "evaluation":
                profiler.evaluations.append(seconds)
            case "checkpoint":
                profiler.checkpoints.append(seconds)
            case "finish":
                profiler.finish_seconds = seconds
            case "move":
                profiler.restart(self.measurements)
        self._renew()

    def announce(self) -> None:
        left, recipe = self.seconds_left, self.model.recipe
        text = describe_total(self.forecast.describe(self._seconds_spent + left))
        if self._step:
            text += f", with {format_duration(left)} left"
        if count := self._step - self._first_step:
            text = f"after {count} measured steps, the run is forecast to take {text}."
        else:
            text = f"the run is forecast to take {text}."
            if not self.measurements and recipe.is_online:
                text += " That leaves out rewards, tools and agents, until a step is measured."
        self.model.job.progress.say(text)

    def describe(self) -> dict[str, Any]:
        """Returns the sections of plan.json that change as the run goes."""
        is_finished = self._profiler.finish_seconds is not None
        is_whole = is_finished and self._step == self.shape.steps
        seconds = self._seconds_spent + (0 if is_whole else self.seconds_left)
        sections: dict[str, Any] = {"run": self.forecast.describe(seconds)}
        if measured := self.measurements:
            sections["measured"] = measured.model_dump(mode="json", exclude_none=True)
        return sections

    def _renew(self) -> None:
        profiler = self._profiler
        self.measurements = profiler.summarise(self._step, self._seconds_spent)
        self.forecast = RunForecast(
            self.model, self.shape, self.measurements, profiler.write_bytes_per_second
        )
        self._renewal_step = self._step + math.ceil(len(profiler.steps) * _RENEWAL_SHARE)

    def _measure_work(self, record: core.StepRecord) -> StepWork:
        """An agent's episode counts as one sample, and a pack of examples as one row."""
        groups, rows, samples = record.groups, self.shape.rows, self.model.job.planner.step.samples
        lengths = [len(sample.tokens) for group in groups for sample in group.samples]
        prompts = sum(group.count_tokens() for group in groups) - sum(lengths)
        count = len(groups) if self.model.recipe.is_online else rows
        return StepWork(
            rows=rows,
            samples=samples,
            prompt_tokens=max(1, prompts / count),
            completion_tokens=max(1, sum(lengths) / (count * samples)),
            completion_stddev=statistics.pstdev(lengths or [0]),
            batches=count / rows,
        )


def _probe_disk(owned: OwnedFiles, size: int) -> float | None:
    """Returns the bytes per second at which a file is hashed, written and synced, as weights
    are."""
    block = os.urandom(_PROBE_BLOCK_BYTES)
    blocks = min(size, _MAX_PROBE_BYTES) // _PROBE_BLOCK_BYTES
    with contextlib.suppress(OSError), owned.scratch() as folder:
        started, digest = time.monotonic(), files.Hash()
        with (folder / "probe").open("wb") as file:
            for _ in range(blocks):
                digest.update(block)
                file.write(block)
        files.sync(folder / "probe")
        return blocks * _PROBE_BLOCK_BYTES / (time.monotonic() - started)
    return None
