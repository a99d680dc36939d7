"""The top-level settings of a run, and the rules that span several sections."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from rollmesh.config.data import DataConfig
from rollmesh.config.fields import (
    DISTILL,
    ONLINE,
    PPO,
    Count,
    CountOrZero,
    OneOrMore,
    OnResume,
    PathKind,
    Section,
    Seed,
    Text,
    UsedBy,
)
from rollmesh.config.functions import AgentConfig, EnvironmentConfig, RewardConfig, ToolConfig
from rollmesh.config.images import ImagesConfig
from rollmesh.config.objects import FunctionSource
from rollmesh.config.placement import ClusterConfig, PlacementConfig, WorkerCount
from rollmesh.config.presets import with_defaults
from rollmesh.config.quantization import QuantizationSetting
from rollmesh.config.training import (
    AdvantageConfig,
    BatchConfig,
    CriticConfig,
    EvalConfig,
    LoraConfig,
    LossConfig,
    OptimizerConfig,
    PolicyLoss,
    PreferenceLoss,
    SamplingConfig,
)

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "float32", "bfloat16"]
ModelImpl = Literal["auto", "native", "transformers"]
Launcher = Literal["auto", "local", "ray"]

_DEFAULT_STEPS = 100
_WITH_REFERENCE = UsedBy((*ONLINE.algorithms, "dpo"))
# SFT and reward models have their usual loss while `loss.kind` is at its default.
_LOSS_KINDS = {
    **dict.fromkeys(ONLINE.algorithms, get_args(PolicyLoss)),
    "dpo": get_args(PreferenceLoss),
    "sft": (*get_args(PolicyLoss), "dft"),
    "reward": get_args(PolicyLoss),
}
_AUTO_AS_NONE = BeforeValidator(lambda value: None if value == "auto" else value)
_AUTO_AS_EMPTY = BeforeValidator(lambda value: {} if value == "auto" else value)


def brings_rows(agent: object) -> bool:
    """Whether the `agent` section, before validation, names an environment with rows of its own."""
    return isinstance(agent, dict) and bool(agent.get("verifiers"))


class PlanConfig(Section):
    prompt_tokens: Count | None = None
    """Sets the prompts' length for `rollmesh plan`, which then reads neither the data nor the
    reward functions."""
    completion_tokens: Count | None = None
    """Sets the mean completion length that the planner assumes. The default is half of
    `sampling.max_new_tokens`."""
    from_run: Annotated[Path | None, PathKind.LOCAL] = None
    """Names the folder of an earlier run, whose measured lengths and times the plan and the
    forecast start from."""


class CheckpointConfig(Section):
    every: CountOrZero = 20
    """Sets the number of steps between checkpoints. With 0, only the last step and those that
    improve `eval.best` are saved."""
    keep: Count = 2
    """Sets the number of checkpoints to keep. Older ones are deleted."""


class Settings(Section):
    """The settings that a recipe and a `Policy` have in common."""

    model: Annotated[Text, PathKind.LOCAL_OR_HUB]
    """Names the model to start from, as a hub name or a folder. It may be a LoRA adapter or a
    checkpoint."""
    revision: Text = "main"
    """Names the branch, tag or commit of a hub model. A resumed run reads the commit that it began
    with."""
    model_impl: ModelImpl = "auto"
    """Chooses what computes the model: Rollmesh's own blocks, or the model's class in
    [transformers](models.md#any-other-model). `auto` is `native` if that supports the model."""
    trust_remote_code: bool = False
    """Sets whether Python code in the files of the model and of reward models is run, in the
    controller and on every worker."""
    tokenizer: Annotated[Text | None, PathKind.LOCAL_OR_HUB] = None
    """Names a model or a folder whose tokenizer replaces the model's own. It is saved with the
    model."""
    chat_template: Annotated[Text | None, PathKind.TEMPLATE] = None
    """Names a Jinja file, or another model's name or folder, whose chat template replaces the
    model's own. The template is saved with the model."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Gives variables for the chat template, such as `enable_thinking`. A row's own variables take
    precedence."""
    eos_token: Text | None = None
    """Names the token that ends a turn. The default is the one with which the chat template ends
    turns. It is saved with the model."""
    seed: Seed = 0
    """Sets the random seed for the order of rows, for sampling and for new adapters."""
    sampling: Annotated[SamplingConfig, ONLINE] = SamplingConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    quantization: QuantizationSetting = None
    """Chooses the [format](quantization.md) of all frozen models: the base under `lora`, a
    reference, a teacher and reward models. The keys below choose for each in its place. By default,
    only the base of an adapter that was trained on a quantised one is quantised."""
    images: ImagesConfig = ImagesConfig()
    dtype: Dtype = "auto"
    """Sets the precision of the computation. `auto` is bfloat16 on GPUs from Ampere on and on AMD
    processors with AVX-512 BF16, and float32 elsewhere."""
    save_dtype: Annotated[Literal["float32", "bfloat16", "float16"], OnResume.FREE] = "float32"
    """Sets the precision of the weights in `model/`. Weights too large for it are saved in
    float32."""
    device: Device = "auto"
    """Chooses the device that computes. `auto` is the GPU if torch finds one."""
    kernels: Text = "auto"
    """Chooses the set of kernels: `cuda`, `avx512_bf16`, `avx512`, `avx2`, `portable` or
    `reference`. `auto` is the first of these that runs on the device."""
    workers: Annotated[WorkerCount | None, _AUTO_AS_NONE, OnResume.FREE] = None
    """Sets the number of workers, or `auto`. `auto` is the number of processes that torchrun or
    srun started, or else one for each GPU, or else one."""
    memory_gib: Annotated[Annotated[float, Field(gt=0, le=2**20)] | None, OnResume.REPLANS] = None
    """Sets a limit on the memory that one worker's tensors take, in GiB. The default is the free
    memory."""
    launcher: Annotated[Launcher, OnResume.FREE] = "auto"
    """Chooses what starts the workers. `auto` is `local`, unless torchrun, srun or you have started
    several processes."""
    cluster: Annotated[ClusterConfig, OnResume.FREE] = ClusterConfig()
    placement: Annotated[PlacementConfig, _AUTO_AS_EMPTY, OnResume.REPLANS] = PlacementConfig()


class Recipe(Settings):
    """All settings of a run, whether they come from a YAML file or from `Trainer`'s keywords."""

    algorithm: Literal["grpo", "ppo", "dpo", "sft", "reward", "distill"] = "grpo"
    """Chooses the training algorithm. PPO and DPO have [defaults of their own](algorithms.md)."""
    preset: (
        Literal["rloo", "reinforce++", "dr-grpo", "dapo", "gspo", "sapo", "cispo", "verl", "trl"]
        | None
    ) = None
    """Chooses a variant of GRPO, whose [defaults](algorithms.md#presets) replace the usual ones."""
    output: Annotated[Path, PathKind.LOCAL, OnResume.FREE]
    """Names the run's folder. For a recipe file, the default is `runs/` and the file's name, beside
    the file."""
    steps: Annotated[Count | None, OnResume.FREE] = None
    """Sets the number of training steps. It is 100 if neither this nor `epochs` is set."""
    epochs: Annotated[Annotated[float, Field(gt=0, le=2**24)] | None, OnResume.FREE] = None
    """Sets the passes over the training rows, in place of `steps`. It may be a fraction."""
    teacher: Annotated[Text | None, PathKind.LOCAL_OR_HUB, DISTILL] = None
    """Names the model that distillation learns from. It must have the same vocabulary."""
    teacher_revision: Annotated[Text, DISTILL] = "main"
    """Names the branch, tag or commit of a `teacher` on the hub."""
    reference: Annotated[Text | None, PathKind.LOCAL_OR_HUB, _WITH_REFERENCE] = None
    """Names the model that DPO and the KL penalty keep the policy close to. The default is the
    starting model."""
    reference_revision: Annotated[Text, _WITH_REFERENCE] = "main"
    """Names the branch, tag or commit of a `reference` on the hub."""
    data: DataConfig
    reward: Annotated[list[RewardConfig], OneOrMore, ONLINE] = []
    reward_processes: Annotated[int, Field(ge=0, le=1024), ONLINE, OnResume.FREE] = 8
    """Limits the processes that run the reward functions of one folder. Tools and the
    environment each have the same limit. Processes after the first start only under load.
    With 0, they all run [in the calling process](rewards.md#in-the-calling-process)."""
    tools: Annotated[list[ToolConfig], OneOrMore, ONLINE] = []
    environment: Annotated[EnvironmentConfig | None, ONLINE] = None
    agent: Annotated[AgentConfig | None, ONLINE] = None
    batch: BatchConfig = BatchConfig()
    advantage: Annotated[AdvantageConfig, ONLINE] = AdvantageConfig()
    critic: Annotated[CriticConfig, PPO] = CriticConfig()
    stream: Annotated[bool, ONLINE, OnResume.REPLANS] = True
    """Sets whether rewards, scoring and training begin on a finished group while other groups are
    still being sampled."""
    max_staleness: Annotated[int, Field(ge=0, le=1024), ONLINE] = 0
    """Sets the number of steps by which generation may run ahead of training."""
    eval: EvalConfig = EvalConfig()
    plan: Annotated[PlanConfig, OnResume.REPLANS] = PlanConfig()
    checkpoint: Annotated[CheckpointConfig, OnResume.FREE] = CheckpointConfig()
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMore, OnResume.FREE] = []
    """Sets where metrics are sent besides `metrics.jsonl`. It may be a list."""
    upload_samples: Annotated[bool, OnResume.FREE] = False
    """Sets whether `wandb` also gets tables of prompts and completions, as `tensorboard` does."""
    trace: Annotated[bool, OnResume.FREE] = False
    """Sets whether the run writes `trace.json`, a timeline for Perfetto."""

    @property
    def is_online(self) -> bool:
        return self.algorithm in ONLINE.algorithms

    @property
    def has_rewards(self) -> bool:
        has_scoring_agent = self.agent and self.algorithm != "distill"
        return self.is_online and bool(self.reward or self.environment or has_scoring_agent)

    @property
    def other_models(self) -> dict[str, str]:
        """The name of each language model that the run reads besides `model`, by its key."""
        has_reference = self.algorithm == "dpo" or (self.is_online and self.loss.kl > 0)
        names = {
            "teacher": self.teacher if self.algorithm == "distill" else None,
            "reference": self.reference if has_reference else None,
        }
        return {key: name for key, name in names.items() if name}

    @property
    def revisions(self) -> dict[str, str]:
        """The revision of each of the `other_models`, by its key."""
        return {"teacher": self.teacher_revision, "reference": self.reference_revision}

    @property
    def functions(self) -> dict[Literal["reward", "tool", "environment"], list[FunctionSource]]:
        """The user's code that the run's pools call, in the recipe's order."""
        return {
            "reward": [reward.function for reward in self.reward if reward.function],
            "tool": [tool.source for tool in self.tools],
            "environment": [self.environment.function] if self.environment else [],
        }

    @field_validator("data")
    @classmethod
    def _has_training_rows(cls, data: DataConfig) -> DataConfig:
        if not data.train:
            raise ValueError("`data.train` is required. Add it.")
        return data

    @model_validator(mode="after")
    def _fits_its_algorithm(self) -> Self:
        if self.algorithm == "distill" and not self.teacher:
            raise ValueError("`teacher` is required. Give it the model to learn from.")
        if self.is_online and not self.has_rewards and self.algorithm != "distill":
            raise ValueError(
                "`reward` is required. Add it, or set `algorithm` to sft, dpo or reward."
            )
        if self.agent and (self.tools or self.environment):
            raise ValueError(
                "`agent` takes the place of `tools` and `environment`. Remove those, and have the "
                "agent call its tools itself."
            )
        if self.preset and self.algorithm != "grpo":
            raise ValueError(
                f"`preset` is for GRPO, but `algorithm` is {self.algorithm}. Remove one."
            )
        if (self.advantage.baseline == "critic") != (self.algorithm == "ppo"):
            raise ValueError("`advantage.baseline` is critic in PPO, and only there. Remove it.")
        if self.loss.kind not in _LOSS_KINDS[self.algorithm]:
            raise ValueError(
                f"`loss.kind` is {self.loss.kind}, which {self.algorithm} does not have. Remove it."
            )
        parts = self.batch.rows * (self.batch.samples if self.is_online else 1)
        if self.batch.updates > parts:
            raise ValueError(
                f"batch.updates is {self.batch.updates}, but each update needs one of the step's "
                f"{parts} {'samples' if self.is_online else 'rows'}. Lower it, or raise batch.rows."
            )
        if self.batch.resample and self.is_online and not self.has_rewards:
            raise ValueError("`batch.resample` chooses groups by their rewards. Remove it.")
        if self.loss.kl_in == "reward" and not self.has_rewards:
            raise ValueError("`loss.kl_in` is reward, but the run has no `reward`. Remove it.")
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

    @model_validator(mode="after")
    def _has_one_revision_of_each_model(self) -> Self:
        """A run records one commit for each name."""
        seen = {self.model: self.revision}
        for key, name in self.other_models.items():
            if (first := seen.setdefault(name, self.revisions[key])) != self.revisions[key]:
                raise ValueError(
                    f"`{key}` is {name}, which the run already reads at the revision {first}. Set "
                    f"`{key}_revision` to that, or download the other one and give its folder."
                )
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, values: dict[str, object]) -> dict[str, object]:
        values = with_defaults(values)
        data = values.get("data") or {}
        if brings_rows(values.get("agent")) and isinstance(data, dict) and not data.get("train"):
            values = {**values, "data": {**data, "train": "verifiers:train"}}
        if values.get("epochs") is None:
            return (
                values if values.get("steps") is not None else {**values, "steps": _DEFAULT_STEPS}
            )
        if values.get("steps") is not None:
            raise ValueError("steps and epochs are both set. Remove one of them.")
        return values
