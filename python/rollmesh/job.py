"""A model and its workers: the plan, which is made before any weight loads, and the loading."""

import time
from collections.abc import Sequence

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.pretrained import Pretrained
from rollmesh.progress import Progress
from rollmesh.recipe import Settings, list_pins
from rollmesh.tokens import Tokenizer


class Job:
    plan: core.Plan  # from `fit`
    search_seconds: float

    def __init__(self, settings: Settings, pool: core.Pool) -> None:
        self.settings = settings
        self.pool = pool
        self.progress = Progress()
        self.pretrained = Pretrained(settings.model)
        self.tokenizer = Tokenizer(self.pretrained)
        self.devices = core.open_devices(pool, settings.device, settings.kernels)
        is_faster = self.devices.bfloat16_is_faster
        self.bfloat16 = is_faster if settings.dtype == "auto" else settings.dtype == "bfloat16"

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def describe(self, *, scalar_head: bool = False, adapted: bool = True) -> core.Model:
        model, lora = self.pretrained.model, self.settings.lora
        if model.scalar_head and not scalar_head:
            raise InputError(
                f"model {self.settings.model} is a reward model, and writes no text. Give a "
                "language model, and name this one in `reward.model`."
            )
        if scalar_head:
            model = core.with_scalar_head(model)
        return core.with_lora(model, lora.rank, lora.alpha) if lora and adapted else model

    def room_for_prompts(self, limit: int | None) -> int:
        positions = self.pretrained.model.max_positions
        new_tokens = self.settings.sampling.max_new_tokens
        if new_tokens >= positions:
            raise InputError(
                f"`sampling.max_new_tokens` is {new_tokens}, but the model has {positions} "
                "positions for prompt and completion together. Lower it."
            )
        return min(positions - new_tokens, limit or positions)

    def call(
        self,
        name: str,
        model: core.Model,
        holder: str = "",
        *,
        lags: bool = False,
        is_early: bool = False,
        foreign_bytes: int = 0,
    ) -> core.Call:
        """With the user's pins. Calls that share those have a number after their name."""
        key = name.split()[0]
        pins = core.Pins()
        if placement := getattr(self.settings.placement, key):
            pins = core.Pins(placement.ranks, **placement.model_dump(include=set(list_pins(key))))
        works = {
            "generate": core.Work.generate,
            "train": core.Work.train,
            "train_critic": core.Work.train,
        }
        return core.Call(
            name,
            works.get(name, core.Work.score),
            model,
            pins,
            holder,
            lags,
            is_early,
            foreign_bytes,
        )

    def reference_call(self) -> core.Call:
        """Under LoRA, it reads the policy's base."""
        return self.call(
            "reference", self.describe(adapted=False), "train" if self.settings.lora else ""
        )

    def fit(
        self,
        calls: Sequence[core.Call],
        rows: int,
        samples: int,
        prompt_tokens: int,
        completion_tokens: int,
        *,
        has_pairs: bool = False,
    ) -> None:
        start = time.perf_counter()
        workload = core.Workload(
            rows,
            samples,
            prompt_tokens,
            completion_tokens,
            self.bfloat16,
            optimizer_moments=2 if self.settings.optimizer.name == "adamw" else 0,
            has_pairs=has_pairs,
            reads_entropy=self.settings.loss.entropy != 0,
        )
        devices = self.devices
        device = core.Device(devices.free_bytes, devices.efficient_tokens, devices.is_fused)
        self.plan = core.fit(calls, workload, device, self.pool.size)
        self.search_seconds = time.perf_counter() - start

    def announce(self) -> None:
        count = self.pool.size
        self.progress.say(
            f"{self.settings.model} in {self.dtype} on {self.devices.type} ({self.devices.kernels} "
            f"kernels), with up to {self.plan.peak_bytes / 2**30:.1f} GiB of tensors"
            + (f" on each of {count} workers" if count > 1 else "")
        )
        for name, call in self.plan.calls.items() if count > 1 else ():
            layout = call.layout
            self.progress.say(
                f"{name}: dp {layout.dp}, pp {layout.pp}, tp {layout.tp} on "
                + ("all workers" if len(call.mesh) == count else f"workers {call.mesh}")
            )

    def load_frozen(
        self, call: str, name: str, source: Pretrained, *, scalar_head: bool = False
    ) -> core.HostedModel:
        model = core.with_scalar_head(source.model) if scalar_head else source.model
        hosted = core.HostedModel(
            self.pool, name, model, self.plan.calls[call], self.bfloat16, False
        )
        with source.open_weights(scalar_head=scalar_head) as weights:
            hosted.load(weights, 0)
        return hosted

    def open_mirror(self, call: str, model: core.HostedModel, *, lags: bool = False) -> core.Mirror:
        mirror = core.Mirror(model, call, self.plan.calls[call], lags)
        if call == "generate" and self.settings.sampling.stop:
            mirror.add_tokenizer(self.tokenizer.to_json())
        return mirror
