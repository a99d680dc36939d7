"""Counts what a run will do: its steps, evaluations and checkpoints, and the bytes it writes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.examples import ExampleDataset
from rollmesh.data.prompts import PromptDataset
from rollmesh.data.rows import RowDataset
from rollmesh.planning.job import Job
from rollmesh.planning.measurements import StepWork
from rollmesh.planning.workloads import count_eval_samples


def count_steps(recipe: Recipe, batches_per_epoch: int) -> int:
    steps = recipe.steps or math.ceil((recipe.epochs or 0) * batches_per_epoch)
    if total := recipe.optimizer.max_updates:
        return min(steps, math.ceil(total / recipe.batch.updates_per_step))
    return steps


class RunShape:
    """`data` is empty for a plan that reads none. The run then has no evaluations, and no steps
    either if it is counted in epochs."""

    def __init__(self, job: Job, recipe: Recipe, data: Mapping[str, RowDataset[Any]]) -> None:
        self._job = job
        self._recipe = recipe
        self._held_out = data.get("eval")
        self.rows, self.batch_fill, batches = recipe.batch.rows, 1.0, 0
        if train := data.get("train"):
            batches = train.count_batches(self.rows)
            self.rows = min(self.rows, len(train.rows))
            self.batch_fill = min(1, len(train.rows) / (batches * self.rows))
        self.steps = count_steps(recipe, batches)
        self.eval_rows = len(self._held_out.rows) if self._held_out else 0
        self.eval_samples = (
            count_eval_samples(recipe) if recipe.is_online else job.planner.step.samples
        )
        # What DPO's reference scores before the first step.
        self.reference_batches = min(self.steps, batches or self.steps) + self.eval_rows / self.rows

    def describe_evaluation(self, step: StepWork) -> StepWork:
        """Returns the work of an evaluation as one batch, given that of a usual step."""
        data, prompt, answer = self._held_out, step.prompt_tokens, step.completion_tokens
        if isinstance(data, ExampleDataset):
            prompt, answer = data.mean_prompt, data.mean_answer
        elif isinstance(data, PromptDataset) and not self._recipe.agent:
            prompt = data.mean_prompt
        return StepWork(
            rows=self.eval_rows,
            samples=self.eval_samples,
            prompt_tokens=max(1, prompt),
            completion_tokens=max(1, answer),
            completion_stddev=step.completion_stddev,
        )

    def count_evaluations(self, first: int) -> int:
        """Counts those from step `first` on. Step 0 stands for the start of the run."""
        settings = self._recipe.eval
        if not self.eval_rows:
            return 0
        count = self._count_due(first, settings.every, is_last_due=settings.at_ends)
        return count + (settings.at_ends and first == 0)

    def count_checkpoints(self, first: int) -> int:
        """With `eval.best`, every evaluation is taken to be an improvement."""
        every, best = self._recipe.checkpoint.every, self._recipe.eval
        count = self._count_due(first, every, is_last_due=True)
        if best.best and self.eval_rows:
            count += self._count_due(first, best.every, is_last_due=True)
            count -= self._count_due(first, math.lcm(every, best.every), is_last_due=True)
        return count

    @functools.cached_property
    def checkpoint_bytes(self) -> int:
        job, recipe = self._job, self._recipe
        trained = (call.model for call in job.planner.calls if call.kind == core.CallKind.train)
        copies = 1 + job.planner.optimizer_moments
        return 4 * copies * sum(map(_count_weights, trained)) + (
            self.policy_bytes
            if recipe.is_online and recipe.max_staleness and not recipe.agent
            else 0
        )

    @functools.cached_property
    def policy_bytes(self) -> int:
        """The policy's trained weights in float32, which under LoRA are its adapters."""
        return 4 * _count_weights(self._job.planner.calls[0].model)

    @functools.cached_property
    def result_bytes(self) -> int:
        """What the run writes at its end: the model, any adapter, or on a quantised base only
        that."""
        pretrained = self._job.pretrained
        value_bytes: int = getattr(torch, self._recipe.save_dtype).itemsize
        model = 0 if pretrained.quantization else value_bytes * _count_weights(pretrained.model)
        return model + (self.policy_bytes if self._recipe.lora else 0)

    def _count_due(self, first: int, every: int, *, is_last_due: bool) -> int:
        """Counts the multiples of `every` from step `first` on, and optionally the last step."""
        if first > self.steps:
            return 0
        multiples = self.steps // every - max(0, first - 1) // every if every else 0
        return multiples + (is_last_due and not (every and self.steps % every == 0))


def _count_weights(model: core.ModelSpec) -> int:
    return sum(map(math.prod, core.list_stored_shapes(model).values()))
