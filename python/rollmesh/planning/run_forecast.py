"""Forecasts a whole run, from the cost model and from whatever has been measured."""

from typing import Any, NamedTuple

from rollmesh.planning.measurements import Measurements
from rollmesh.planning.run_shape import RunShape
from rollmesh.planning.step_model import StepModel

_ASSUMED_WRITE_BYTES_PER_SECOND = 5e8
# What saving takes besides the weights: the tokenizer, the manifest, and at the end the report.
_CHECKPOINT_OVERHEAD_SECONDS = 0.05
_FINISH_OVERHEAD_SECONDS = 0.2
_EVALUATION_CALLS = ("generate", "reward", "teacher", "score")


class Cost(NamedTuple):
    """The time of one occurrence of a part of a run."""

    seconds: float
    is_measured: bool


class RunForecast:
    """`costs` has the parts start, compute, waiting, evaluation, checkpoint and finish. A step
    consists of compute and waiting."""

    def __init__(
        self,
        model: StepModel,
        shape: RunShape,
        measured: Measurements | None,
        write_bytes_per_second: float | None = None,
    ) -> None:
        """`write_bytes_per_second` is a newer figure than that of `measured`."""
        self._shape = shape
        self.work = work = model.expect(measured.work if measured else None)
        self.write_bytes_per_second = (
            write_bytes_per_second
            or (measured and measured.write_bytes_per_second)
            or _ASSUMED_WRITE_BYTES_PER_SECOND
        )
        own = measured if measured and model.is_same_setup(measured) else None
        self.warmup_seconds = own.warmup_seconds if own else 0
        slowdown, step = model.find_slowdown(measured), model.predict(work)
        waiting = measured.waiting_seconds / measured.work.all_samples if measured else 0
        batch = (work.rows, work.samples)
        is_same_batch = bool(measured and (measured.work.rows, measured.work.samples) == batch)

        def choose(known: float | None, predicted: float) -> Cost:
            return Cost(predicted, False) if known is None else Cost(known, True)

        def write(size: int) -> float:
            return size / self.write_bytes_per_second

        evaluation = Cost(0, False)
        if samples := shape.eval_rows * shape.eval_samples:
            if own and own.evaluation_seconds_per_sample is not None:
                evaluation = Cost(samples * own.evaluation_seconds_per_sample, True)
            else:
                calls = model.predict(shape.describe_evaluation(work)).calls
                computing = sum(
                    seconds * (slowdown.generate if name == "generate" else slowdown.step)
                    for name, seconds in calls.items()
                    if name.split()[0] in _EVALUATION_CALLS
                )
                evaluation = Cost(computing + samples * waiting, False)
        scoring = step.calls["reference"] if model.recipe.algorithm == "dpo" else 0
        self.costs = {
            "start": Cost(
                scoring * slowdown.step * shape.reference_batches
                + (own.start_seconds + own.warmup_seconds if own else 0),
                bool(own),
            ),
            "compute": Cost(step.seconds * slowdown.step, bool(own)),
            "waiting": Cost(waiting * work.all_samples, is_same_batch),
            "evaluation": evaluation,
            "checkpoint": choose(
                own.checkpoint_seconds if own else None,
                _CHECKPOINT_OVERHEAD_SECONDS + write(shape.checkpoint_bytes),
            ),
            "finish": choose(
                own.finish_seconds if own else None,
                _FINISH_OVERHEAD_SECONDS + write(shape.result_bytes),
            ),
        }

    @property
    def step_seconds(self) -> float:
        return self.costs["compute"].seconds + self.costs["waiting"].seconds

    def seconds_left(self, step: int, *, is_wrapped_up: bool = False) -> float:
        """Returns the time from the end of a step to the end of the run. With `is_wrapped_up`, the
        step's own checkpoint and evaluation are done. Step 0 stands for the loaded models."""
        counts = self._count_parts(step, step + is_wrapped_up)
        return sum(count * self.costs[name].seconds for name, count in counts.items())

    def describe(self, seconds: float | None = None) -> dict[str, Any]:
        """Returns the section `run` of plan.json. `seconds` is the whole time, if it is better
        known than as the sum of the parts."""
        steps = self._shape.steps
        counts = {"start": 1} | self._count_parts(0, 0)
        seconds = seconds or self.costs["start"].seconds + self.seconds_left(0)
        return {
            "steps": steps or None,
            "seconds": seconds if steps else None,
            "tokens_per_second": self.work.tokens
            / (seconds / steps if steps else self.step_seconds),
            "parts": {
                name: {"count": count, **self.costs[name]._asdict()}
                for name, count in counts.items()
                if count and steps
            },
        }

    def _count_parts(self, step: int, first_unsaved: int) -> dict[str, int]:
        shape = self._shape
        return {
            "compute": shape.steps - step,
            "waiting": shape.steps - step,
            "evaluation": shape.count_evaluations(first_unsaved),
            "checkpoint": shape.count_checkpoints(first_unsaved),
            "finish": 1,
        }
