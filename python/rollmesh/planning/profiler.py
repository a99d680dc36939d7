"""Sums up the steps, evaluations and checkpoints that a run has timed, as `Measurements`."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.planning.measurements import Measurements, StepWork
from rollmesh.planning.plan_summary import read_placement
from rollmesh.planning.run_shape import RunShape
from rollmesh.planning.step_model import StepModel
from rollmesh.system.time_left import FEW, MAX_HISTORY, keep_recent, keep_steady

# So many steps of its own tell a run more than earlier measurements do.
SETTLING_STEPS = 3


class TimedStep(NamedTuple):
    work: StepWork
    seconds: float  # with logging, and without evaluations and checkpoints
    generate_seconds: float
    train_seconds: float
    flat_groups: float | None = None  # the fraction that resampling replaces


class Profiler:
    def __init__(self, model: StepModel, shape: RunShape, earlier: Measurements | None) -> None:
        self._model = model
        self._shape = shape
        self._earlier = earlier
        self.steps: collections.deque[TimedStep] = collections.deque(maxlen=MAX_HISTORY)
        self.evaluations: list[float] = []
        self.checkpoints: list[float] = []
        self.start_seconds = 0.0
        self.finish_seconds: float | None = None
        self.probed_bytes_per_second: float | None = None
        self._warmup_seconds = 0.0

    @property
    def write_bytes_per_second(self) -> float | None:
        shape = self._shape
        # A small checkpoint, such as an adapter's, takes mostly overheads.
        if self.checkpoints and shape.checkpoint_bytes >= shape.result_bytes:
            return shape.checkpoint_bytes / statistics.fmean(keep_recent(self.checkpoints))
        return self.probed_bytes_per_second

    def restart(self, measured: Measurements | None) -> None:
        """Forgets the steps, which another placement has outdated, and goes on from `measured`."""
        self._earlier = measured
        self.steps.clear()

    def summarise(self, step: int, seconds: float) -> Measurements | None:
        """`seconds` is the run's time up to `step`, which is the last that it has taken."""
        model, earlier = self._model, self._earlier
        is_comparable = earlier and model.is_same_setup(earlier)
        if not self.steps:
            return earlier
        known = {
            "step": step,
            "seconds": seconds,
            "start_seconds": self.start_seconds,
            "write_bytes_per_second": self.write_bytes_per_second,
            "finish_seconds": self.finish_seconds,
        }
        if self.evaluations:
            samples = self._shape.eval_rows * self._shape.eval_samples
            mean = statistics.fmean(keep_steady(self.evaluations))
            known["evaluation_seconds_per_sample"] = mean / samples
        if self.checkpoints:
            known["checkpoint_seconds"] = statistics.fmean(keep_recent(self.checkpoints))
        values = earlier.model_dump() if earlier and is_comparable else {}
        values |= {key: value for key, value in known.items() if value is not None}
        if len(self.steps) >= SETTLING_STEPS or not is_comparable:
            values |= self._summarise_steps()
        return Measurements.model_validate(values)

    def _summarise_steps(self) -> dict[str, object]:
        """The first step is too slow to count, but its lengths are as good as any. The cost model
        converts the times of the other steps to the work that is expected from now on."""
        model, recipe, steps = self._model, self._model.recipe, list(self.steps)
        timed = keep_steady(steps)
        timed_work = _pool(each.work for each in timed)
        predicted = model.predict(timed_work)
        generating = statistics.fmean(each.generate_seconds for each in timed)
        training = statistics.fmean(each.train_seconds for each in timed)
        # Generation that has run ahead makes a few steps short, but it cannot keep doing so.
        seconds = max(statistics.fmean(each.seconds for each in timed), generating, training)

        calls = [call for call in model.job.planner.calls if not call.off_step_share]
        trainers = (call.name for call in calls if call.kind == core.CallKind.train)
        slowdown = training / sum(predicted.calls[name] for name in trainers)
        predicted_generating = predicted.calls.get("generate", 0)
        if recipe.agent or recipe.tools or recipe.environment:  # generation waits for them
            generating = min(generating, slowdown * predicted_generating)
        predicted_calls = sum(predicted.calls[call.name] for call in calls)
        busy = generating + slowdown * (predicted_calls - predicted_generating)
        # The calls are taken to overlap as much as in the simulation.
        computing = min(seconds, predicted.seconds * busy / predicted_calls) or seconds

        work = model.expect(self._pool_recent(steps))
        expected = model.predict(work)
        if 1 < len(steps) <= FEW:
            usual = seconds * model.predict(steps[0].work).seconds / predicted.seconds
            self._warmup_seconds = max(0, steps[0].seconds - usual)
        if generating:
            generating *= expected.calls["generate"] / predicted_generating
        return {
            "setup": model.setup,
            "placement": read_placement(model.job.plan),
            "work": work,
            "compute_seconds": computing * expected.seconds / predicted.seconds,
            "generate_seconds": generating,
            "waiting_seconds": (seconds - computing) * work.batches / timed_work.batches,
            "warmup_seconds": self._warmup_seconds,
        }

    def _pool_recent(self, steps: Sequence[TimedStep]) -> StepWork:
        recent, resample = keep_recent(steps), self._model.recipe.batch.resample
        work = _pool(each.work for each in recent)
        shares = [each.flat_groups for each in recent if each.flat_groups is not None]
        if not resample or len(steps) > FEW or len(shares) < len(recent):
            return work
        # A few steps have too few batches to average, but they have many groups.
        flat = statistics.fmean(shares, [each.work.batches for each in recent])
        return work.model_copy(update={"batches": expect_batches(work.rows, flat, resample)})


def expect_batches(rows: int, flat: float, resample: int) -> float:
    """Returns the mean number of batches until `rows` groups are not flat, if each is flat with
    probability `flat`, and `resample` batches may be added."""
    if flat <= 0 or flat >= 1:
        return 1 + resample * (flat >= 1)

    def chance(groups: int, kept: int) -> float:
        ways = math.lgamma(groups + 1) - math.lgamma(kept + 1) - math.lgamma(groups - kept + 1)
        return math.exp(ways + kept * math.log1p(-flat) + (groups - kept) * math.log(flat))

    return 1 + sum(
        chance(batches * rows, kept) for batches in range(1, resample + 1) for kept in range(rows)
    )


def _pool(steps: Iterable[StepWork]) -> StepWork:
    """Returns the mean step. Its deviation is that of all the steps' completions together."""
    works = list(steps)
    weights = [each.batches for each in works]
    answer = statistics.fmean([each.completion_tokens for each in works], weights)
    squares = [(w.completion_stddev or 0) ** 2 + (w.completion_tokens - answer) ** 2 for w in works]
    return StepWork(
        rows=works[0].rows,
        samples=works[0].samples,
        prompt_tokens=statistics.fmean([each.prompt_tokens for each in works], weights),
        completion_tokens=answer,
        completion_stddev=math.sqrt(statistics.fmean(squares, weights)),
        batches=statistics.fmean(weights),
    )
