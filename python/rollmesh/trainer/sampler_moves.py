"""Moves generation to a better placement between two steps."""

from typing import Any

from rollmesh._engine import core
from rollmesh.planning.plan_summary import describe_mesh
from rollmesh.planning.replanning import Move, Replanner
from rollmesh.system.time_left import format_duration
from rollmesh.trainer import stale_weights
from rollmesh.trainer.algorithms.base import Algorithm
from rollmesh.trainer.run_folder import RunFolder
from rollmesh.trainer.run_timer import RunTimer


class SamplerMover:
    """A move reshards the trainer's weights to the new sampler, and restarts nothing. The user's
    rewards and environments therefore keep any state that they have."""

    def __init__(self, algorithm: Algorithm[Any], folder: RunFolder, timer: RunTimer) -> None:
        self._algorithm = algorithm
        self._folder = folder
        self._timer = timer
        self._replanner = Replanner(timer.model)

    def find_next_review(self, step: int) -> int | None:
        """Returns the next step after which `review` is due. No samples may be in flight then."""
        return self._replanner.find_next_review(step)

    def review(self, step: int) -> None:
        timer, forecast = self._timer, self._timer.forecast
        if not timer.is_settled or not timer.measurements:
            return
        # A step's time covers the resharding, and the new sampler has to warm up.
        cost = forecast.step_seconds + forecast.warmup_seconds
        if self._algorithm.stale_sampler:
            cost += 2 * timer.shape.policy_bytes / forecast.write_bytes_per_second
        if move := self._replanner.find_move(timer.measurements, timer.shape.steps - step, cost):
            self._make(move)

    def advise(self, step: int) -> None:
        """Tells the user of a much better plan that the run cannot move to by itself."""
        measured, steps = self._timer.measurements, self._timer.shape.steps
        if measured and (seconds := self._replanner.find_advice(measured, steps - step)):
            tokens = round(measured.work.completion_tokens)
            self._algorithm.job.progress.say(
                f"a new plan for the measured lengths is forecast to save "
                f"{format_duration(seconds)}, but it may round differently. To get it, stop the "
                f"run, and resume it with plan.completion_tokens={tokens}"
            )

    def _make(self, move: Move) -> None:
        algorithm, job, folder = self._algorithm, self._algorithm.job, self._folder

        def apply() -> None:
            job.planner.adopt(move.problem, move.forecast)
            algorithm.move_sampler()

        def replace() -> core.WeightReplica:
            apply()
            assert algorithm.stale_sampler
            return algorithm.stale_sampler

        with self._timer.timing("move"):
            if not (stale := algorithm.stale_sampler):
                apply()
            elif not stale_weights.carry_over(stale, folder.files, replace):
                return
            folder.record_placement(job)
        folder.update_plan(job, self._timer.describe())
        job.progress.say(
            f"generate moves to {describe_mesh(job, 'generate')}. That is forecast to save "
            f"{format_duration(move.saved_seconds)}, and changes no result."
        )
