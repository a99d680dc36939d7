"""Looks for a better placement once a run has measured its steps.

Whether a move pays depends on measured times, which differ from run to run. A run therefore makes
only moves that change no bit of its results. On exact kernels, those are the moves of `generate`
that keep its tp. Any change to a trainer's layout would round the gradient differently.
"""

import contextlib
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.config.placement import GeneratePlacement, PlacementConfig
from rollmesh.errors import InputError
from rollmesh.planning.measurements import Measurements
from rollmesh.planning.plan_summary import read_placement
from rollmesh.planning.profiler import SETTLING_STEPS
from rollmesh.planning.step_model import StepModel

# A placement must save this share of a step, and over the run this many times what the move costs.
_MIN_GAIN = 0.05
_MIN_PAYBACK = 3
# Advice asks the user to stop the run, so it needs a larger gain, and a long run.
_MIN_ADVISED_GAIN = 0.1
_MIN_ADVISED_SECONDS = 300
_MESH_KEYS = ("workers", "dp", "tp", "pp", "ep", "cp")


class Move(NamedTuple):
    problem: core.Problem
    forecast: core.Forecast
    saved_seconds: float  # over the rest of the run


class Replanner:
    def __init__(self, model: StepModel) -> None:
        self._model = model
        self._loaded = model.job.plan  # the plan that the other calls keep
        # The last measurements under each placement of `generate` that the run has had.
        self._tried: dict[str, Measurements] = {}

    @property
    def may_move(self) -> bool:
        job, recipe = self._model.job, self._model.recipe
        pins = recipe.placement.generate
        return (
            recipe.is_online
            and job.is_exact
            and job.workers > 1
            and not any(getattr(pins, key, None) for key in _MESH_KEYS)
            and not job.tower.reserved_bytes  # the tower was loaded beside the sampler
            and not recipe.agent  # a review would end its processes, and the state that they hold
        )

    def find_next_review(self, step: int) -> int | None:
        """Returns the first of the steps 3, 6, 12 and so on that comes after `step`."""
        if not self.may_move:
            return None
        return SETTLING_STEPS << (step // SETTLING_STEPS).bit_length()

    def find_move(self, measured: Measurements, steps_left: int, cost: float) -> Move | None:
        """Returns a move that pays, if there is one. It may lead back to an earlier placement, if
        that was measured to be faster. `cost` is the time that a move takes."""
        model, work = self._model, measured.work
        self._tried[_identify(measured.placement)] = measured
        candidates = {key: each.placement for key, each in self._tried.items()}
        with contextlib.suppress(InputError):
            found = self._search(measured)
            candidates.setdefault(_identify(found), found)

        def predict(placement: PlacementConfig) -> float:
            known = self._tried.get(_identify(placement), measured)
            return model.predict(work, placement).seconds * model.find_slowdown(known).step

        best = min(candidates.values(), key=predict)
        gain = measured.compute_seconds - predict(best)
        step_seconds = measured.compute_seconds + measured.waiting_seconds
        pays = gain >= _MIN_GAIN * step_seconds and gain * steps_left >= _MIN_PAYBACK * cost
        if not pays or best.generate == measured.placement.generate:
            return None
        # This is the plan that the run gets if it resumes with the new placement.
        job = model.job
        problem = job.planner.make_problem(
            job.planner.step, job.planner.lengths, self._with_generate(best.generate)
        )
        with contextlib.suppress(InputError):
            forecast = core.find_plan(problem)
            if self._keeps_results(forecast.plan):
                return Move(problem, forecast, gain * steps_left - cost)
        return None

    def find_advice(self, measured: Measurements, steps_left: int) -> float | None:
        """Returns the seconds that a new plan for the measured lengths would save, if they are
        worth stopping the run for. Such a plan may round differently."""
        model, job, work = self._model, self._model.job, measured.work
        is_long = measured.compute_seconds * steps_left >= _MIN_ADVISED_SECONDS
        is_planned_for = model.recipe.plan.completion_tokens == round(work.completion_tokens)
        if not is_long or is_planned_for or not model.recipe.is_online or job.workers == 1:
            return None
        problem = job.planner.make_problem(
            job.planner.step, model.to_lengths(work), model.recipe.placement
        )
        with contextlib.suppress(InputError):
            best = read_placement(core.find_plan(problem).plan)
            share = 1 - model.predict(work, best).seconds / model.predict(work).seconds
            gain = share * measured.compute_seconds
            is_clear = gain >= _MIN_ADVISED_GAIN * (
                measured.compute_seconds + measured.waiting_seconds
            )
            if is_clear and gain * steps_left >= _MIN_ADVISED_SECONDS:
                return gain * steps_left
        return None

    def _search(self, measured: Measurements) -> PlacementConfig:
        model, job, calls = self._model, self._model.job, self._loaded.calls
        problem = job.planner.make_problem(
            job.planner.step,
            model.to_lengths(measured.work),
            self._with_generate(model.recipe.placement.generate),
            prefers_default_tp=calls["generate"].mesh.shape.tp == calls["train"].mesh.shape.tp,
        )
        return read_placement(core.find_plan(problem).plan)

    def _with_generate(self, generate: GeneratePlacement | None) -> PlacementConfig:
        return read_placement(self._loaded).model_copy(update={"generate": generate})

    def _keeps_results(self, plan: core.Plan) -> bool:
        """Also checks that the plan has room for what the other calls were loaded with."""
        old, new = self._loaded.calls, plan.calls
        sampler, trainer = new["generate"].mesh, new["train"].mesh
        may_reuse = (sampler.ranks, sampler.shape.pp) == (trainer.ranks, trainer.shape.pp)
        return (
            sampler.shape.tp == old["generate"].mesh.shape.tp
            # A trainer's state slots limit its micro-batches, and a placement cannot pin them.
            and all(
                new[name].options.state_slots == old[name].options.state_slots
                for name in old
                if name != "generate"
            )
            and (
                not may_reuse
                or new["train"].options.reuse_tokens == old["train"].options.reuse_tokens
            )
        )


def _identify(placement: PlacementConfig) -> str:
    return placement.model_dump_json(include={"generate"})
