"""Predicts a planned job's step for other work and other placements than those of its plan."""

import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError
from rollmesh.planning.job import Job
from rollmesh.planning.measurements import Measurements, StepWork
from rollmesh.planning.plan_summary import read_placement
from rollmesh.planning.step_description import SequenceLengths
from rollmesh.planning.workloads import has_fixed_lengths

_CACHED_PREDICTIONS = 16


class StepPrediction(NamedTuple):
    seconds: float
    calls: Mapping[str, float]  # each call's seconds in that step, or on one batch outside it


class Slowdown(NamedTuple):
    """Measured times divided by the cost model's."""

    step: float = 1
    generate: float = 1


class StepModel:
    def __init__(self, job: Job, recipe: Recipe, rows: int, batch_fill: float = 1) -> None:
        """`rows` are those of a full batch, of which the mean batch has `batch_fill`."""
        self.job = job
        self.recipe = recipe
        self._rows = rows
        self._batch_fill = batch_fill
        self._predict = functools.lru_cache(_CACHED_PREDICTIONS)(self._simulate)

    @functools.cached_property
    def setup(self) -> str:
        """Identifies the models and the workers. It is empty for a described cluster."""
        job, recipe = self.job, self.recipe
        if not job.has_workers:
            return ""
        models = (recipe.model, recipe.other_models, recipe.lora, recipe.quantization)
        calls = [call.name for call in job.planner.calls if not call.off_step_share]
        workers = (job.pool.hosts(), job.device, job.kernels, job.dtype)
        key = repr((models, job.pretrained.model_impl, recipe.algorithm, calls, workers))
        return hashlib.sha256(key.encode()).hexdigest()[:16]

    def expect(self, measured: StepWork | None) -> StepWork:
        """Returns the work of a usual step. `measured` replaces what the plan had to assume."""
        recipe, lengths = self.recipe, self.job.planner.lengths
        prompt, answer, stddev = lengths.mean_prompt, lengths.mean_answer, lengths.answer_stddev
        batches = self._batch_fill
        if measured and recipe.is_online:
            if recipe.agent or recipe.environment:  # they write prompts of their own
                prompt = min(measured.prompt_tokens, self.job.max_positions)
            if not has_fixed_lengths(recipe):
                answer = min(measured.completion_tokens, lengths.longest_answer)
                stddev = measured.completion_stddev
            if recipe.batch.resample:
                batches = min(measured.batches, 1 + recipe.batch.resample)
        return StepWork(
            rows=self._rows,
            samples=self.job.planner.step.samples,
            prompt_tokens=max(1, prompt),
            completion_tokens=max(1, answer),
            completion_stddev=stddev,
            batches=batches,
        )

    def to_lengths(self, work: StepWork) -> SequenceLengths:
        return self.job.planner.lengths._replace(
            mean_prompt=work.prompt_tokens,
            mean_answer=work.completion_tokens,
            answer_stddev=work.completion_stddev,
        )

    def predict(self, work: StepWork, placement: PlacementConfig | None = None) -> StepPrediction:
        """Returns the cost model's times, by default under the job's own placement."""
        return self._predict(work, (placement or read_placement(self.job.plan)).model_dump_json())

    def find_slowdown(self, measured: Measurements | None) -> Slowdown:
        """Returns no correction if the measurements are of other models or workers."""
        if not measured or not self.is_same_setup(measured):
            return Slowdown()
        predicted = self.predict(measured.work, measured.placement)
        generating = predicted.calls.get("generate")
        return Slowdown(
            measured.compute_seconds / predicted.seconds,
            measured.generate_seconds / generating if generating else 1,
        )

    def is_same_setup(self, measured: Measurements) -> bool:
        return bool(self.setup) and measured.setup == self.setup

    def _simulate(self, work: StepWork, placement: str) -> StepPrediction:
        planner, share = self.job.planner, min(1, work.batches)
        step = planner.step._replace(rows=work.rows, samples=work.samples)
        pins = PlacementConfig.model_validate_json(placement)
        try:
            forecast = core.simulate_plan(planner.make_problem(step, self.to_lengths(work), pins))
        except InputError:  # the placement's sizes were fitted to other work, so scale the plan's
            forecast = planner.forecast
            share *= work.rows * work.samples / (planner.step.rows * planner.step.samples)
        calls = {call.name: call.seconds * share for call in forecast.calls}
        seconds = forecast.timeline.step_seconds * share
        # Resampling generates and rewards further batches, one after the other, and trains on none.
        for name in calls if work.batches > 1 else ():
            if name.split()[0] in ("generate", "reward"):
                seconds += (work.batches - 1) * calls[name]
                calls[name] *= work.batches
        return StepPrediction(seconds, calls)
