"""Defines `JobPlanner`, which describes a job to the engine's planner and keeps the chosen plan."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig
from rollmesh.config.recipe import Recipe, Settings
from rollmesh.errors import InputError
from rollmesh.planning import cpu_tp
from rollmesh.planning.step_description import ModelCall, SequenceLengths, StepShape


class JobPlanner:
    # `choose` sets these attributes.
    problem: core.Problem
    forecast: core.Forecast
    plan: core.Plan
    search_seconds: float

    def __init__(
        self,
        settings: Settings,
        calls: Sequence[ModelCall],
        step: StepShape,
        lengths: SequenceLengths,
        nodes: list[core.NodeGroup],
        *,
        cpus: core.DeviceCapabilities | None,
        bfloat16: bool,
        has_own_cache: bool,
        teacher_hidden: int,
    ) -> None:
        """`cpus` is None on GPUs. `has_own_cache` is that of the policy's model, and
        `teacher_hidden` is 0 without a teacher."""
        self.calls, self.step, self.lengths = calls, step, lengths
        self._settings = settings
        self._nodes = nodes
        self._cpus = cpus
        self._bfloat16 = bfloat16
        self._has_own_cache = has_own_cache
        self._teacher_hidden = teacher_hidden

    @property
    def optimizer_moments(self) -> int:
        return 2 if self._settings.optimizer.name == "adamw" else 0

    def choose(self, earlier: PlacementConfig | None, earlier_tp: int | None) -> None:
        """Searches for the fastest plan that fits. A resumed run first tries its `earlier`
        placement, and then on CPUs its `earlier_tp`."""
        placement = self._settings.placement
        if earlier:
            with contextlib.suppress(InputError):
                self._search(earlier)
                return
        if (tp := self._choose_cpu_tp(earlier_tp)) > 1:
            with contextlib.suppress(InputError):
                self._search(cpu_tp.with_train(placement, tp=tp))
                return
        self._search(placement)

    def adopt(self, problem: core.Problem, forecast: core.Forecast) -> None:
        """Makes this the plan by which models are loaded from now on."""
        self.problem, self.forecast, self.plan = problem, forecast, forecast.plan

    def make_problem(
        self,
        step: StepShape,
        lengths: SequenceLengths,
        placement: PlacementConfig,
        nodes: list[core.NodeGroup] | None = None,
        *,
        prefers_default_tp: bool = False,
    ) -> core.Problem:
        """Describes the job to the planner, by default on its own nodes."""
        settings, copies = self._settings, 1
        if self._has_own_cache:
            # Every sample has a copy of its prompt, and only the samples of a pair stay together.
            copies = 2 if step.has_pairs else 1
            step = step._replace(rows=math.ceil(step.rows * step.samples / copies), samples=copies)
        workload = core.Workload(
            prompt_tokens=copies * lengths.longest_prompt,
            completion_tokens=lengths.longest_answer,
            mean_prompt_tokens=copies * lengths.mean_prompt,
            mean_completion_tokens=lengths.mean_answer,
            completion_stddev=lengths.answer_stddev,
            bfloat16=self._bfloat16,
            optimizer_moments=self.optimizer_moments,
            reads_entropy=settings.loss.entropy != 0,
            has_sampling_masks=settings.sampling.restricts_tokens,
            has_balancing_loss=settings.loss.router_aux_loss_coef > 0,
            teacher_hidden=self._teacher_hidden,
            **step._asdict(),
        )
        calls = [call.to_core(placement) for call in self.calls]
        return core.Problem(
            calls,
            workload,
            nodes or self._nodes,
            prefers_default_tp or self._cpus is not None,
            has_memory_cap=settings.memory_gib is not None,
        )

    def _choose_cpu_tp(self, earlier: int | None) -> int:
        """Returns 1 to leave tp to the search, which on CPUs uses it only if nothing else fits."""
        placement = self._settings.placement
        # The sizes of a `Policy`'s steps are only guesses.
        is_run = isinstance(self._settings, Recipe) and self.calls[0].name == "train"
        if not self._cpus or not is_run or not cpu_tp.leaves_tp_open(placement):
            return 1
        make_problem = functools.partial(self.make_problem, self.step, self.lengths)
        return earlier or cpu_tp.choose_tp(
            make_problem,
            placement,
            self._cpus,
            self._nodes,
            bfloat16=self._bfloat16,
            generates=any(call.kind == core.CallKind.generate for call in self.calls),
        )

    def _search(self, placement: PlacementConfig) -> None:
        start = time.perf_counter()
        problem = self.make_problem(self.step, self.lengths, placement)
        self.adopt(problem, core.find_plan(problem))
        self.search_seconds = time.perf_counter() - start
