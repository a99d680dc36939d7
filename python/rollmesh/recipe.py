"""The recipe's keys, with their types, defaults and meanings. docs/keys.md is made from these."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.fields import FieldInfo


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _auto_as_empty(value: object) -> object:
    return {} if value == "auto" else value


def _auto_as_none(value: object) -> object:
    return None if value == "auto" else value


# The upper limits keep the engine's products of sizes within 64 bits.
Count = Annotated[int, Field(ge=1, le=2**24)]
CountOrZero = Annotated[int, Field(ge=0, le=2**24)]
Samples = Annotated[int, Field(ge=1, le=2**12)]
Amount = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
MAX_WORKERS = 4096
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Rank = Annotated[int, Field(ge=0, lt=MAX_WORKERS)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Columns(Section):
    prompt: Text | None = None
    """Unless set, the first of `prompt`, `question` and `problem`. Dots reach inside a column."""
    answer: Text | None = None
    """Unless set, the first of `reward_model.ground_truth`, `ground_truth`, `answer` and
    `solution`."""


class Data(Section):
    train: Annotated[Texts, Field(min_length=1)]
    """A file, a pattern such as `parts/*.parquet`, a hub data set, or a list of these."""
    eval: Texts = []
    """Held-out rows, in the same forms."""
    subset: Text | None = None
    """A hub data set's configuration, such as `main`."""
    train_split: Text = "train"
    """Of a hub data set."""
    eval_split: Text = "test"
    """Of a hub data set."""
    columns: Columns = Columns()
    shuffle: bool = True
    """A new order in each epoch."""
    chat: bool = False
    """Wrap a string prompt as a user message."""
    system: Text | None = None
    """A system message for each prompt that has none. It implies `chat`."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are dropped, as are those that leave the model no room for a whole sample."""


class Reward(Section):
    function: Text
    """`file.py:function`, `module:function` or a built-in's name."""
    weight: float = 1.0
    """Its factor in the sum, when `reward` is a list."""
    timeout: Annotated[float, Field(gt=0)] = 60.0
    """Seconds for one call."""
    args: dict[str, JsonValue] = {}
    """More keyword arguments. Numbers, `true` and `false` arrive as such, unless quoted."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value


class Batch(Section):
    rows: Annotated[int, Field(ge=1, le=2**16)] = 4
    """Data rows per step, at most 65,536. An epoch's last batch may be short."""
    samples: Samples = 8
    """Completions per row, at most 4,096."""
    updates: Count = 1
    """Optimiser updates per step, each on its own part of the rows."""

    @model_validator(mode="after")
    def _has_a_row_per_update(self) -> Self:
        if self.updates > self.rows:
            raise ValueError(
                f"batch.updates is {self.updates}, but each update needs one of the step's "
                f"{self.rows} rows. Lower it, or raise batch.rows."
            )
        return self


class Sampling(Section):
    max_new_tokens: Count = 256
    """The longest completion."""
    temperature: Amount = 1.0
    """0 is greedy, which only evaluation accepts."""
    top_k: CountOrZero = 0
    """0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """1 is off."""
    ignore_eos: bool = False
    """End tokens do not end a sample."""
    stop: Texts = []
    """A string or a list. A sample ends with the token that completes one, and keeps it."""


class Evaluation(Section):
    every: CountOrZero = 0
    """Steps between evaluations, besides those before and after training. 0 is none."""
    samples: Samples | None = None
    """Completions per held-out row. Unless set, `batch.samples`, or 1 if greedy."""
    temperature: Amount | None = None
    """Unless set, `sampling.temperature`."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass in pass@k."""


class Loss(Section):
    aggregation: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"] = "token-mean"
    """How an update's token losses become one number."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 less this."""
    clip_high: Amount = 0.2
    """The ratio is clipped above at 1 plus this."""
    kl: Amount = 0.0
    """The weight of the KL to the starting model. Above 0, a second copy of it is loaded."""


class Optimizer(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """SGD has no momentum."""
    lr: Amount = 1e-6
    """The peak learning rate."""
    weight_decay: Amount = 0.0
    """Decoupled, on every weight."""
    max_grad_norm: Amount = 1.0
    """0 is off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The decay after the warm-up."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises."""


class Checkpoint(Section):
    every: CountOrZero = 20
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""
    keep: Count = 2
    """How many of the newest stay."""


class Cluster(Section):
    timeout: Annotated[float, Field(ge=1, le=2**24)] = 60.0
    """Seconds of silence after which a worker, or the controller, counts as frozen."""
    join_timeout: Annotated[float, Field(ge=1, le=2**24)] = 300.0
    """Seconds for all workers to start and join."""
    restarts: CountOrZero = 5
    """How often lost workers are replaced between one checkpoint and the next. 0 is never."""
    interface: Text | None = None
    """The network interface for Gloo, NCCL and UCX. Unless set, the one that leads to rank 0."""
    ray_address: Text | None = None
    """Of the Ray cluster's head. Unless set, `RAY_ADDRESS`, or the cluster that this host is in."""


class CallPlacement(Section):
    workers: Annotated[list[Rank], Field(min_length=1)] | None = None
    dp: WorkerCount | None = None
    tp: WorkerCount | None = None
    pp: WorkerCount | None = None
    micro_batch_tokens: Count | None = None
    offload: bool | None = None

    @property
    def replica_size(self) -> int:
        return (self.tp or 1) * (self.pp or 1)

    @property
    def ranks(self) -> list[int] | None:
        return self.workers or (list(range(self.dp * self.replica_size)) if self.dp else None)

    @model_validator(mode="after")
    def _has_a_worker_per_shard(self) -> Self:
        needed = (self.dp or 1) * self.replica_size
        sizes = f"dp {self.dp or 1}, tp {self.tp or 1} and pp {self.pp or 1} take {needed} workers"
        if needed > MAX_WORKERS:
            raise ValueError(f"a placement's {sizes}, but a run has at most {MAX_WORKERS}.")
        if self.workers and self.dp and len(self.workers) != needed:
            raise ValueError(
                f"a placement names workers {self.workers}, but its {sizes}. Make them agree, or "
                "remove dp."
            )
        return self


class GeneratePlacement(CallPlacement):
    cache_tokens: Annotated[int, Field(ge=1, le=2**32)] | None = None


class TrainPlacement(CallPlacement):
    recompute: bool | None = None
    shard_gradients: bool | None = None
    shard_weights: bool | None = None


class Placement(Section):
    generate: GeneratePlacement | None = None
    reference: CallPlacement | None = None
    train: TrainPlacement | None = None


def list_pins(call: str) -> list[str]:
    """The keys of a call's placement that have the same name and meaning in the engine's layout."""
    section: type[Section] = get_args(Placement.model_fields[call].annotation)[0]
    return [key for key in section.model_fields if key not in ("workers", "dp")]


class Recipe(Section):
    model: Text
    """A hub name or a folder."""
    algorithm: Literal["grpo"] = "grpo"
    """What to learn."""
    output: Path
    """The run's folder. Unless set, `runs/` and the recipe's name, beside the recipe."""
    steps: Count | None = None
    """The run's length. 100, unless this or `epochs` is set."""
    epochs: Count | None = None
    """The run's length in passes over the data."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For the order of rows and for sampling."""
    data: Data
    reward: Annotated[list[Reward], BeforeValidator(_as_list), Field(min_length=1)]
    reward_processes: Annotated[int, Field(ge=1, le=1024)] = 8
    """The most processes that run rewards. Beyond the first, they start only if calls queue."""
    batch: Batch = Batch()
    sampling: Sampling = Sampling()
    eval: Evaluation = Evaluation()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    checkpoint: Checkpoint = Checkpoint()
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """Where else metrics go: `tensorboard`, `wandb` or both."""
    trace: bool = False
    """Write `trace.json`, a timeline for Perfetto."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute. `auto` is bfloat16 on GPUs from Ampere on and on AMD's AVX-512 BF16."""
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of `model/`. Weights too large for it are saved in float32."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is the GPU if torch finds one."""
    kernels: Text = "auto"
    """`avx512_bf16`, `avx512`, `avx2`, `portable` or `reference`. `auto` is the first that runs."""
    workers: Annotated[WorkerCount | None, BeforeValidator(_auto_as_none)] = None
    """`auto` or a number. `auto` is one per GPU, or else one, or what torchrun or srun started."""
    launcher: Literal["auto", "local", "ray"] = "auto"
    """`auto` is `local`, unless torchrun, srun or you have started several processes."""
    cluster: Cluster = Cluster()
    placement: Annotated[Placement, BeforeValidator(_auto_as_empty)] = Placement()

    @model_validator(mode="before")
    @classmethod
    def _has_one_length(cls, values: dict[str, object]) -> dict[str, object]:
        if values.get("epochs") is None:
            return values if values.get("steps") is not None else {**values, "steps": 100}
        if values.get("steps") is not None:
            raise ValueError("steps and epochs are both set. Remove one of them.")
        return values


def list_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, each section before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from list_keys(kind, f"{prefix}{name}.")
