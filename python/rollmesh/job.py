"""Turns a recipe into the engine's settings and a plan, before any weight is loaded."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmesh.dataset import Dataset, Row
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.pretrained import Pretrained
from rollmesh.progress import Progress
from rollmesh.recipe import Recipe, list_pins
from rollmesh.rewards.pool import Pool
from rollmesh.rewards.scorer import Scorer
from rollmesh.tokens import Tokenizer


class Job:
    """Everything that can be wrong with the input, but for the weights, is found in making one."""

    def __init__(self, recipe: Recipe, pool: core.Pool, rewards: Pool, *, trains: bool) -> None:
        self.recipe = recipe
        self.pool = pool
        self.progress = Progress()
        self.pretrained = Pretrained(recipe.model)
        self.tokenizer = Tokenizer(self.pretrained)
        self.scorer = Scorer(recipe, rewards, self.progress.warn)
        data = recipe.data
        self.train_data = self._load_data(data.train, data.train_split) if trains else None
        self.eval_data = self._load_data(data.eval, data.eval_split) if data.eval else None
        self.datasets = [data for data in (self.train_data, self.eval_data) if data]
        self.has_reference = trains and recipe.loss.kl > 0
        self.devices = core.open_devices(pool, recipe.device, recipe.kernels)
        is_faster = self.devices.bfloat16_is_faster
        self.bfloat16 = is_faster if recipe.dtype == "auto" else recipe.dtype == "bfloat16"
        start = time.perf_counter()
        self.plan = self._fit(trains)
        self.search_seconds = time.perf_counter() - start

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def load_model(
        self, call: str, *, checkpoint: Path | None = None, version: int = 0
    ) -> core.HostedModel:
        """On the workers of that call. Only `train`'s can be trained."""
        name = "reference" if call == "reference" else "policy"
        placement = self.plan.calls[call]
        model = core.HostedModel(
            self.pool, name, self.pretrained.model, placement, self.bfloat16, call == "train"
        )
        (Pretrained(str(checkpoint)) if checkpoint else self.pretrained).load_into(model, version)
        return model

    def open_sampler(self, policy: core.HostedModel) -> core.Sampler:
        sampler = core.Sampler(policy, self.plan.calls["generate"])
        if self.recipe.sampling.stop:
            sampler.add_tokenizer(self.tokenizer.to_json())
        return sampler

    def save_model(self, model: core.HostedModel, dtype: str, folder: Path) -> None:
        self.pretrained.save(model.weights(), dtype, folder)
        self.tokenizer.save(folder)

    def announce(self) -> None:
        recipe, progress = self.recipe, self.progress
        count = self.pool.size
        progress.say(
            f"{recipe.model} in {self.dtype} on {self.devices.type} ({self.devices.kernels} "
            f"kernels), with up to {self.plan.peak_bytes / 2**30:.1f} GiB of tensors"
            + (f" on each of {count} workers" if count > 1 else "")
        )
        for name, call in self.plan.calls.items() if count > 1 else ():
            layout = call.layout
            progress.say(
                f"{name}: dp {layout.dp}, pp {layout.pp}, tp {layout.tp} on "
                + ("all workers" if len(call.mesh) == count else f"workers {call.mesh}")
            )
        if self.train_data and recipe.batch.rows < self.plan.calls["train"].layout.dp:
            progress.warn(
                f"`batch.rows` is {recipe.batch.rows}, and a row's samples stay together, so some "
                "workers will be idle. Raise it."
            )
        for data in self.datasets:
            progress.say(f"{data.name}: {len(data.rows):,} rows")
            if data.dropped:
                progress.warn(
                    f"dropped {data.dropped:,} more, with prompts over {data.max_tokens} tokens"
                )
        if any("\\n" in stop for stop in recipe.sampling.stop):
            progress.warn('`sampling.stop` holds a backslash and an n. A newline is written "\\n".')
        if self.train_data and recipe.batch.samples == 1:
            progress.warn("`batch.samples` is 1, so every advantage is 0. GRPO needs 2 or more.")

    def sampling(self, samples: int, temperature: float) -> core.Sampling:
        settings = self.recipe.sampling
        truncation = core.Truncation(settings.top_k, settings.top_p)
        return core.Sampling(
            seed=self.recipe.seed,
            samples=samples,
            max_new_tokens=settings.max_new_tokens,
            distribution=core.Distribution(temperature, truncation, self.tokenizer.unknown_ids),
            end_ids=[] if settings.ignore_eos else self.tokenizer.end_ids,
            stops=settings.stop,
        )

    def grpo(self) -> core.Grpo:
        batch, loss = self.recipe.batch, self.recipe.loss
        aggregation = getattr(core.Aggregation, loss.aggregation.replace("-", "_"))
        return core.Grpo(
            rows=batch.rows,
            updates=batch.updates,
            sampling=self.sampling(batch.samples, self.recipe.sampling.temperature),
            objective=core.GrpoObjective(aggregation, loss.clip_low, loss.clip_high, loss.kl),
        )

    def optimization(self, steps: int) -> core.Optimization:
        settings = self.recipe.optimizer
        decay = getattr(core.Decay, settings.schedule)
        return core.Optimization(
            method=getattr(core.Method, settings.name),
            schedule=core.Schedule(settings.lr, decay, settings.warmup_steps, steps),
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )

    def front(
        self, data: Dataset, batches: Iterator[tuple[int, Sequence[Row]]], monitor: core.Monitor
    ) -> core.Front:
        """Feeds the engine `batches`, each with its step, and scores what it samples."""

        def next_batch() -> core.Batch | None:
            step, rows = next(batches, (0, ()))
            prompts = [
                core.Prompt(row.number, ids)
                for row, ids in zip(rows, data.encode(rows), strict=True)
            ]
            return core.Batch(step, prompts) if prompts else None

        def request_rewards(group: core.Group) -> None:
            ids = [sample.tokens for sample in group.samples]
            texts = [self.tokenizer.decode(tokens) for tokens in ids]
            self.scorer.request(data, data.find(group.prompt.row), texts, ids)

        return core.Front(next_batch, request_rewards, self.scorer.receive, monitor)

    def _load_data(self, names: Sequence[str], split: str) -> Dataset:
        positions = self.pretrained.model.max_positions
        new_tokens = self.recipe.sampling.max_new_tokens
        if new_tokens >= positions:
            raise InputError(
                f"`sampling.max_new_tokens` is {new_tokens}, but the model has {positions} "
                "positions for prompt and completion together. Lower it."
            )
        limit = min(positions - new_tokens, self.recipe.data.max_prompt_tokens or positions)
        with _without_gc():
            data = Dataset(names, split, self.recipe.data, self.tokenizer, limit)
        self.scorer.check(data)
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
        devices = self.devices
        device = core.Device(devices.free_bytes, devices.efficient_tokens, devices.is_fused)
        pins = {
            call: core.Pins(placement.ranks, **placement.model_dump(include=set(list_pins(call))))
            for call, placement in recipe.placement
            if placement
        }
        return core.fit(self.pretrained.model, workload, device, self.pool.size, pins)


@contextlib.contextmanager
def open_job(recipe: Recipe, pool: core.Pool, *, trains: bool) -> Iterator[Job]:
    names = [reward.function for reward in recipe.reward]
    with contextlib.closing(Pool(names, recipe.reward_processes)) as rewards:
        job = Job(recipe, pool, rewards, trains=trains)
        job.announce()
        yield job


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """The collector would walk the rows again and again as they pile up, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
