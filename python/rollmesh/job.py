"""Turns a recipe into the engine's settings and a plan, before any weight is loaded."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmesh import hardware
from rollmesh.data import Dataset, Row
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.pretrained import Pretrained
from rollmesh.recipe import Recipe
from rollmesh.rewards import Reward
from rollmesh.tokens import Tokenizer

_PIN_KEYS = {"micro_batch_tokens", "recompute", "cache_tokens"}


class Job:
    """Everything that can be wrong with the input, but for the weights, is found in making one."""

    def __init__(self, recipe: Recipe, *, trains: bool) -> None:
        hardware.check_single_process()
        self.recipe = recipe
        self.reward = Reward(recipe.reward)
        self.kernels = core.Kernels(hardware.find_device(recipe.device), recipe.kernels)
        is_faster = self.kernels.bfloat16_is_faster and hardware.has_bfloat16(self.kernels.device)
        self.bfloat16 = is_faster if recipe.dtype == "auto" else recipe.dtype == "bfloat16"
        self.pretrained = Pretrained(recipe.model)
        self.tokenizer = Tokenizer(self.pretrained)
        self.train_data = self._load_data(recipe.data.train) if trains else None
        self.eval_data = self._load_data(recipe.data.eval) if recipe.data.eval else None
        self.datasets = [data for data in (self.train_data, self.eval_data) if data]
        self.has_reference = trains and recipe.loss.kl > 0
        start = time.perf_counter()
        self.plan = self._fit(trains)
        self.search_seconds = time.perf_counter() - start

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def load_decoder(self, *, trainable: bool) -> core.Decoder:
        return self.pretrained.load_decoder(self.kernels, core.Storage(self.bfloat16, trainable))

    def count_steps(self, data: Dataset) -> int:
        return self.recipe.steps or (self.recipe.epochs or 0) * math.ceil(
            len(data.rows) / self.recipe.batch.rows
        )

    def sampling(self, samples: int, temperature: float) -> core.Sampling:
        settings = self.recipe.sampling

        def has_stop(tails: list[list[int]]) -> list[bool]:
            texts = (self.tokenizer.decode(tail, with_special=True) for tail in tails)
            return [any(stop in text for stop in settings.stop) for text in texts]

        # A token is at least a byte. One more keeps a leading space, which decoding may strip.
        window = max((len(stop.encode()) + 1 for stop in settings.stop), default=0)
        truncation = core.Truncation(settings.top_k, settings.top_p)
        return core.Sampling(
            seed=self.recipe.seed,
            samples=samples,
            max_new_tokens=settings.max_new_tokens,
            distribution=core.Distribution(temperature, truncation, self.tokenizer.unknown_ids),
            end_ids=[] if settings.ignore_eos else self.tokenizer.end_ids,
            stop=core.StopText(window, has_stop),
        )

    def grpo(self, steps: int) -> core.Grpo:
        batch, loss, optimizer = self.recipe.batch, self.recipe.loss, self.recipe.optimizer
        aggregation = getattr(core.Aggregation, loss.aggregation.replace("-", "_"))
        decay = getattr(core.Decay, optimizer.schedule)
        return core.Grpo(
            rows=batch.rows,
            updates=batch.updates,
            sampling=self.sampling(batch.samples, self.recipe.sampling.temperature),
            objective=core.GrpoObjective(aggregation, loss.clip_low, loss.clip_high, loss.kl),
            optimization=core.Optimization(
                method=getattr(core.Method, optimizer.name),
                schedule=core.Schedule(optimizer.lr, decay, optimizer.warmup_steps, steps),
                weight_decay=optimizer.weight_decay,
                max_grad_norm=optimizer.max_grad_norm,
            ),
        )

    def front(self, data: Dataset, batches: Iterator[tuple[int, Sequence[Row]]]) -> core.Front:
        """Feeds the engine `batches`, each with its step, and scores what it samples."""

        def next_batch() -> core.Batch | None:
            step, rows = next(batches, (0, ()))
            return (
                core.Batch(step, [core.Prompt(row.index, row.ids) for row in rows])
                if rows
                else None
            )

        def reward(group: core.Group) -> list[float | None]:
            ids = [sample.tokens for sample in group.samples]
            texts = [self.tokenizer.decode(tokens) for tokens in ids]
            return self.reward.score(data, data.rows[group.prompt.row], texts, ids)

        return core.Front(next_batch, reward)

    def _load_data(self, path: Path) -> Dataset:
        positions = self.pretrained.model.max_positions
        new_tokens = self.recipe.sampling.max_new_tokens
        if new_tokens >= positions:
            raise InputError(
                f"`sampling.max_new_tokens` is {new_tokens}, but the model has {positions} "
                "positions for prompt and completion together. Lower it."
            )
        limit = min(positions - new_tokens, self.recipe.data.max_prompt_tokens or positions)
        data = Dataset(path, self.recipe.data, self.tokenizer, limit)
        self.reward.check_columns(data)
        return data

    def _fit(self, trains: bool) -> core.Plan:
        recipe = self.recipe
        workload = core.Workload(
            rows=recipe.batch.rows,
            samples=recipe.batch.samples,
            prompt_tokens=max(data.longest_prompt for data in self.datasets),
            completion_tokens=recipe.sampling.max_new_tokens,
            bfloat16=self.bfloat16,
            trains=trains,
            has_reference=self.has_reference,
            optimizer_moments=2 if recipe.optimizer.name == "adamw" else 0,
        )
        kernels = self.kernels
        device = core.Device(
            hardware.free_bytes(kernels.device), kernels.efficient_tokens, kernels.is_fused
        )
        pins = {
            call: core.Pins(**placement.model_dump(include=_PIN_KEYS))
            for call, placement in recipe.placement
            if placement
        }
        return core.fit(self.pretrained.model, workload, device, pins)
