"""The recipe's keys, types, defaults and meanings. docs/reference/keys.md is made from these."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.fields import FieldInfo

from rollmesh.config.objects import DataSource
from rollmesh.config.presets import with_defaults


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _auto_as_empty(value: object) -> object:
    return {} if value == "auto" else value


def _auto_as_none(value: object) -> object:
    return None if value == "auto" else value


# The upper limits keep the engine's products of sizes within 64 bits.
Count = Annotated[int, Field(ge=1, le=2**24)]
CountOrZero = Annotated[int, Field(ge=0, le=2**24)]
SampleCount = Annotated[int, Field(ge=1, le=2**12)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
DataSources = Annotated[list[DataSource], BeforeValidator(_as_list)]
MAX_WORKERS = 16384
WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Rank = Annotated[int, Field(ge=0, lt=MAX_WORKERS)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class FunctionSection(Section):
    """A section whose `function` may stand in its place."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value


class ColumnsConfig(Section):
    prompt: Text | None = None
    """Unless set, the first of `prompt`, `question`, `problem` and `instruction`. Dots reach
    inside a column."""
    answer: Text | None = None
    """Unless set, the first of `reward_model.ground_truth`, `ground_truth`, `answer` and
    `solution`."""
    completion: Text | None = None
    """For SFT. Unless set, the first of `completion`, `response`, `answer`, `solution` and
    `output`."""
    messages: Text | None = None
    """For SFT on whole conversations or texts. Unless set, `messages`, `conversations` or
    `text`."""
    chosen: Text = "chosen"
    """A pair's preferred answer."""
    rejected: Text = "rejected"
    """Its other answer."""


class DataConfig(Section):
    train: Annotated[DataSources, Field(min_length=1)]
    """A file, a pattern such as `parts/*.parquet`, a folder, a hub data set, or a list of these."""
    eval: DataSources = []
    """Held-out rows, in the same forms."""
    subset: Text | None = None
    """Of a folder or a hub data set, such as `main`."""
    train_split: Text = "train"
    """Of a folder or a hub data set."""
    eval_split: Text = "test"
    """Of a folder or a hub data set."""
    encoding: Text = "utf-8"
    """Of text files, by Python's name for it, such as `cp1252` or `utf-16`."""
    columns: ColumnsConfig = ColumnsConfig()
    shuffle: bool = True
    """A new order in each epoch."""
    chat: bool = False
    """Wrap a string prompt as a user message."""
    system: Text | None = None
    """A system message for each prompt that has none. It implies `chat`."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are dropped, as are those that leave the model no room for a whole sample."""
    max_tokens: Count | None = None
    """For SFT and pairs: a prompt and one answer are cut to this. Unless set, the model's limit."""


class RewardConfig(FunctionSection):
    function: Text | None = None
    """`file.py:function`, `module:function` or a built-in's name."""
    model: Text | None = None
    """In place of a function, a sequence classifier's hub name or folder."""
    label: Text | None = None
    """The classifier's label whose logit is the reward. Of one or two, the last unless set."""
    weight: float = 1.0
    """Its factor in the sum, when `reward` is a list."""
    timeout: Positive = 60.0
    """Seconds for one call of a function."""
    args: dict[str, JsonValue] = {}
    """More keyword arguments. Numbers, `true` and `false` arrive as such, unless quoted."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.function) == bool(self.model):
            raise ValueError("each reward needs either `function` or `model`. Give it one of them.")
        if self.label if self.function else self.args:
            raise ValueError(
                f"reward {self.name}: `label` is for a model, and `args` for a function. Remove it."
            )
        return self

    @property
    def name(self) -> str:
        return self.function or self.model or ""


class ToolConfig(FunctionSection):
    function: Text
    """`file.py:function` or `module:function`, with type hints and a docstring."""
    timeout: Positive = 60.0
    """Seconds for one call."""


class EnvironmentConfig(FunctionSection):
    function: Text
    """`file.py:Class` or `module:Class`, with `reset` and `step`."""
    timeout: Positive = 60.0
    """Seconds for one call of either."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for making it."""


class BatchConfig(Section):
    rows: Annotated[int, Field(ge=1, le=2**16)] = 4
    """Data rows per step, at most 65,536. An epoch's last batch may be short."""
    samples: SampleCount = 8
    """Completions per row, at most 4,096."""
    updates: Count = 1
    """Optimiser updates per step, each on its own part of the rows."""
    resample: Annotated[int, Field(ge=0, le=255)] = 0
    """The most further batches that a step draws to replace groups whose rewards are equal."""

    @model_validator(mode="after")
    def _has_a_row_per_update(self) -> Self:
        if self.updates > self.rows:
            raise ValueError(
                f"batch.updates is {self.updates}, but each update needs one of the step's "
                f"{self.rows} rows. Lower it, or raise batch.rows."
            )
        return self


class SamplingConfig(Section):
    max_new_tokens: Count = 256
    """The longest completion, with all its turns and their replies."""
    temperature: NonNegative = 1.0
    """0 is greedy, which only evaluation accepts."""
    top_k: CountOrZero = 0
    """0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """1 is off."""
    ignore_eos: bool = False
    """End tokens do not end a sample."""
    stop: Texts = []
    """A string or a list. A sample ends with the token that completes one, and keeps it."""
    max_turns: Count = 8
    """With tools or an environment, how often the model may speak in one sample."""


class EvalConfig(Section):
    every: CountOrZero = 0
    """Steps between evaluations, besides those before and after training. 0 is none."""
    samples: SampleCount | None = None
    """Completions per held-out row. Unless set, `batch.samples`, or 1 if greedy."""
    temperature: NonNegative | None = None
    """Unless set, `sampling.temperature`."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass in pass@k."""


class AdvantageConfig(Section):
    baseline: Literal["group", "leave-one-out", "none", "critic"] = "group"
    """What is taken from the reward. `critic` is PPO's."""
    scale: Literal["group", "batch", "none"] = "group"
    """`group` divides by the group's deviation, and `batch` whitens the step's tokens."""
    epsilon: Positive = 1e-6
    """Added to the group's deviation."""
    gamma: Proportion = 1.0
    """The discount per token, with the baselines `none` and `critic`."""
    gae_lambda: Proportion = 0.95
    """GAE's lambda, with `critic`."""
    overlong_share: Proportion = 0.0
    """Over this last share of `sampling.max_new_tokens`, a penalty grows. 0 is off."""
    overlong_penalty: NonNegative = 1.0
    """What it takes from the reward at the limit."""

    @model_validator(mode="after")
    def _has_a_group_to_scale_by(self) -> Self:
        if self.scale == "group" and not self.compares_samples:
            raise ValueError(
                f"advantage.baseline is {self.baseline}, which compares no group. Set "
                "advantage.scale to batch or none."
            )
        return self

    @property
    def compares_samples(self) -> bool:
        return self.baseline in ("group", "leave-one-out")


class LossConfig(Section):
    kind: Literal["clipped", "gspo", "cispo", "sigmoid", "ipo"] = "clipped"
    """The first three are for GRPO and PPO, and the others for DPO."""
    aggregation: Literal[
        "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How an update's token losses become one number."""
    clip_low: Proportion = 0.2
    """The ratio is clipped below at 1 less this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this."""
    clip_dual: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, the ratio is clipped above at this."""
    kl: NonNegative = 0.0
    """The weight of the KL to the starting model. Without LoRA, that loads a second copy of it."""
    kl_estimator: Literal["k1", "k2", "k3", "k3-weighted", "k3-clamped"] = "k3"
    """How a sampled token estimates it."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where it is added."""
    entropy: float = 0.0
    """The weight of a bonus for each token's entropy."""
    max_weight: Annotated[float, Field(ge=1)] = 2.0
    """With `max_staleness`, importance weights are cut off here."""
    beta: Positive = 0.1
    """DPO's."""


class CriticConfig(Section):
    lr: NonNegative = 1e-5
    """PPO's critic has this learning rate, and the rest of `optimizer`."""
    clip: NonNegative = 0.2
    """How far a value may move within a step before its loss is clipped."""


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """Of the adapters on every linear layer but the head. Without `lora`, all weights train."""
    alpha: Positive = 32.0
    """They are scaled by alpha / rank."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """SGD has no momentum."""
    lr: NonNegative = 1e-6
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Decoupled, on every weight."""
    max_grad_norm: NonNegative = 1.0
    """0 is off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The decay after the warm-up."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises."""


class PlanConfig(Section):
    prompt_tokens: Count | None = None
    """For `rollmesh plan`, it stands in for the data and for reward functions."""
    completion_tokens: Count | None = None
    """The answers' mean length, to plan by. Unless set, half of `sampling.max_new_tokens`."""


class CheckpointConfig(Section):
    every: CountOrZero = 20
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""
    keep: Count = 2
    """How many of the newest stay."""


class ClusterConfig(Section):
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


class ScorePlacement(CallPlacement):
    offload: bool | None = None


class GeneratePlacement(ScorePlacement):
    cache_tokens: Annotated[int, Field(ge=1, le=2**32)] | None = None


class TrainPlacement(ScorePlacement):
    recompute: bool | None = None
    shard_gradients: bool | None = None
    shard_weights: bool | None = None


class PolicyPlacement(TrainPlacement):
    reuse_tokens: Annotated[int, Field(ge=0, le=2**30)] | None = None


class PlacementConfig(Section):
    generate: GeneratePlacement | None = None
    reference: ScorePlacement | None = None
    reward: CallPlacement | None = None
    values: ScorePlacement | None = None
    score: ScorePlacement | None = None
    train: PolicyPlacement | None = None
    train_critic: TrainPlacement | None = None


def list_layout_keys(call: str) -> list[str]:
    """The keys of a call's placement that have the same name and meaning in the engine's layout."""
    section: type[Section] = get_args(PlacementConfig.model_fields[call].annotation)[0]
    return [key for key in section.model_fields if key not in ("workers", "dp")]


class Settings(Section):
    """What a recipe and a `Policy` both have."""

    model: Text
    """A hub name or a folder."""
    revision: Text = "main"
    """Of a hub model: a branch, a tag or a commit. A resumed run reads the commit that it began
    with."""
    chat_template: Text | None = None
    """A Jinja file, or another model's name or folder, in place of the model's own template. It is
    saved with the model."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the chat template, such as `enable_thinking`. A row's own take precedence."""
    eos_token: Text | None = None
    """The token that ends a turn. Unless set, the one that the chat template ends turns with. It is
    saved with the model."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For the order of rows, sampling and new adapters."""
    sampling: SamplingConfig = SamplingConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute. `auto` is bfloat16 on GPUs from Ampere on and on AMD's AVX-512 BF16."""
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of `model/`. Weights too large for it are saved in float32."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is the GPU if torch finds one."""
    kernels: Text = "auto"
    """`cuda`, `avx512_bf16`, `avx512`, `avx2`, `portable` or `reference`. `auto` is the first that
    runs."""
    workers: Annotated[WorkerCount | None, BeforeValidator(_auto_as_none)] = None
    """`auto` or a number. `auto` is one per GPU, or else one, or what torchrun or srun started."""
    memory_gib: Annotated[float, Field(gt=0, le=2**20)] | None = None
    """The most that a worker's tensors may take, where that is less than what is free."""
    launcher: Literal["auto", "local", "ray"] = "auto"
    """`auto` is `local`, unless torchrun, srun or you have started several processes."""
    cluster: ClusterConfig = ClusterConfig()
    placement: Annotated[PlacementConfig, BeforeValidator(_auto_as_empty)] = PlacementConfig()


class Recipe(Settings):
    algorithm: Literal["grpo", "ppo", "dpo", "sft", "reward"] = "grpo"
    """What to learn. PPO and DPO have [defaults of their own](algorithms.md)."""
    preset: (
        Literal["rloo", "reinforce++", "dr-grpo", "dapo", "gspo", "cispo", "verl", "trl"] | None
    ) = None
    """The [defaults of a relative of GRPO](algorithms.md#presets)."""
    output: Path
    """The run's folder. Unless set, `runs/` and the recipe's name, beside the recipe."""
    steps: Count | None = None
    """The run's length. 100, unless this or `epochs` is set."""
    epochs: Count | None = None
    """The run's length in passes over the data."""
    data: DataConfig
    reward: Annotated[list[RewardConfig], BeforeValidator(_as_list)] = []
    reward_processes: Annotated[int, Field(ge=1, le=1024)] = 8
    """The most processes for each folder's rewards, and as many for its tools and for the
    environment. Beyond the first, they start only under load."""
    tools: Annotated[list[ToolConfig], BeforeValidator(_as_list)] = []
    environment: EnvironmentConfig | None = None
    batch: BatchConfig = BatchConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    critic: CriticConfig = CriticConfig()
    stream: bool = True
    """Rewards, scoring and training begin on a group while others are still being sampled."""
    max_staleness: Annotated[int, Field(ge=0, le=1024)] = 0
    """How many steps generation may run ahead of training."""
    eval: EvalConfig = EvalConfig()
    plan: PlanConfig = PlanConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """Where else metrics go. It may be a list."""
    trace: bool = False
    """Write `trace.json`, a timeline for Perfetto."""

    @property
    def is_online(self) -> bool:
        return self.algorithm in ("grpo", "ppo")

    @model_validator(mode="after")
    def _fits_its_algorithm(self) -> Self:
        if self.is_online and not self.reward and not self.environment:
            raise ValueError(
                "`reward` is required. Add it, or set `algorithm` to sft, dpo or reward."
            )
        if self.preset and self.algorithm != "grpo":
            raise ValueError(
                f"`preset` is for GRPO, but `algorithm` is {self.algorithm}. Remove one."
            )
        if (self.advantage.baseline == "critic") != (self.algorithm == "ppo"):
            raise ValueError("`advantage.baseline` is critic in PPO, and only there. Remove it.")
        if (self.loss.kind in ("sigmoid", "ipo")) != (self.algorithm == "dpo"):
            raise ValueError(
                f"`loss.kind` is {self.loss.kind}, which {self.algorithm} does not have. Remove it."
            )
        if self.batch.resample and (self.max_staleness or self.batch.samples < 2):
            raise ValueError(
                "`batch.resample` needs `max_staleness: 0`, and 2 or more `batch.samples`. Set it "
                "to 0."
            )
        for name in ("generate", "train", "train_critic") if self.max_staleness else ():
            if (call := getattr(self.placement, name)) and call.offload:
                raise ValueError(
                    f"with `max_staleness`, {name} is never idle. Remove "
                    f"`placement.{name}.offload`."
                )
        return self

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: dict[str, object]) -> dict[str, object]:
        values = with_defaults(values)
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
