"""TRL's config classes, with its fields and defaults. `arguments` says what becomes of each."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments

from rollmesh.distributed.launch_env import find_rank
from rollmesh.errors import InputError


@dataclass
class BaseConfig(TrainingArguments):
    """transformers' arguments, without the process group and the devices that they would set up."""

    # The fields that a command line may give as JSON.
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "rollmesh",
    ]

    logging_steps: float = 10
    bf16: bool | None = None  # type: ignore[assignment]
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    pad_to_multiple_of: int | str | None = "auto"
    rollmesh: dict[str, Any] | str | None = None
    """Keys of a recipe, such as `workers`, which take precedence over the translated ones."""

    def __post_init__(self) -> None:
        held = {"bf16": not self.fp16 if self.bf16 is None else self.bf16}
        # transformers would check these against this process's device, or start their engines.
        for name in ("bf16_full_eval", "tf32", "deepspeed", "fsdp"):
            held[name] = getattr(self, name)
        vars(self).update(dict.fromkeys(held))
        super().__post_init__()  # type: ignore[no-untyped-call]
        vars(self).update(held)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.use_cpu or not torch.cuda.is_available() else "cuda")

    @property
    def n_gpu(self) -> int:
        return int(self.device.type == "cuda")

    @property
    def process_index(self) -> int:
        return find_rank()[0]

    @property
    def local_process_index(self) -> int:
        return self.process_index

    @property
    def world_size(self) -> int:
        return find_rank()[1]

    @property
    def update_size(self) -> int:
        """The rows of an update, or in GRPO and RLOO its completions."""
        return self.per_device_train_batch_size * self.world_size * self.gradient_accumulation_steps


@dataclass
class OfflineConfig(BaseConfig):
    max_length: int | None = 1024
    dataset_num_proc: int | None = None
    activation_offloading: bool = False
    pad_token: str | None = None


@dataclass
class SFTConfig(OfflineConfig):
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *BaseConfig._VALID_DICT_FIELDS,
        "dataset_kwargs",
    ]

    learning_rate: float = 2e-5
    loss_type: str = "nll"
    router_aux_loss_coef: float | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    chat_template_path: str | None = None
    eos_token: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | str | None = None
    shuffle_dataset: bool = False
    truncation_mode: str = "keep_start"
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = False


@dataclass
class DPOConfig(OfflineConfig):
    learning_rate: float = 1e-6
    beta: float = 0.1
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    use_weighting: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = True
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.loss_type
        self.loss_type = [given] if isinstance(given, str) else given


@dataclass
class RewardConfig(OfflineConfig):
    learning_rate: float = 1e-4
    center_rewards_coefficient: float | None = None
    disable_dropout: bool = True
    chat_template_path: str | None = None
    eos_token: str | None = None


@dataclass
class OnlineConfig(BaseConfig):
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *BaseConfig._VALID_DICT_FIELDS,
        "generation_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
    ]

    learning_rate: float = 1e-6
    remove_unused_columns: bool = False
    shuffle_dataset: bool = True
    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    max_completion_length: int | None = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    log_completions: bool = False
    log_multimodal: bool = True
    log_unique_prompts: bool = False
    num_completions_to_print: int | None = None
    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    use_transformers_paged: bool = False
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216

    def __post_init__(self) -> None:
        super().__post_init__()
        micro_batch = self.per_device_train_batch_size * self.world_size
        steps = self.steps_per_generation or self.gradient_accumulation_steps
        size = self.generation_batch_size = self.generation_batch_size or micro_batch * steps
        self.steps_per_generation = self.steps_per_generation or size // micro_batch
        if size != micro_batch * self.steps_per_generation:
            raise InputError(
                f"`generation_batch_size` is {size}, but it must be `steps_per_generation` times "
                f"the {micro_batch} completions that all processes take at once. Remove one."
            )
        if self.num_generations < 2 or size % self.num_generations:
            raise InputError(
                f"`num_generations` is {self.num_generations}, but it must be 2 or more, and "
                f"divide the {size} completions that are sampled together. Change either."
            )


@dataclass
class RLOOConfig(OnlineConfig):
    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None


@dataclass
class GRPOConfig(OnlineConfig):
    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"
    delta: float | None = None
    use_bias_correction_kl: bool = True
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    off_policy_mask_threshold: float | None = None
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2
    max_tool_calling_iterations: int | None = None
    cast_lm_head_to_fp32: bool = False
    log_completions_hub_repo: str | None = None
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.scale_rewards
        self.scale_rewards = {True: "group", False: "none"}.get(given, given)
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0
