import enum
from collections.abc import Callable, Mapping, Sequence

import torch

class Model:
    vocabulary: int
    max_positions: int

def check_family(model_type: str) -> None: ...
def describe(config: Mapping[str, bool | int | float | str | list[str]]) -> Model: ...

class Prompt:
    row: int
    tokens: list[int]
    def __init__(self, row: int, tokens: Sequence[int]) -> None: ...

class Batch:
    def __init__(self, step: int, prompts: Sequence[Prompt]) -> None: ...

class Finish(enum.Enum):
    stop = ...
    length = ...

class Sample:
    tokens: list[int]
    log_probs: list[float]
    finish: Finish
    reward: float | None
    advantage: float

class Group:
    prompt: Prompt
    samples: list[Sample]

class Record:
    step: int
    groups: list[Group]
    metrics: dict[str, float]

class Layout:
    micro_batch_tokens: int
    recompute: bool
    cache_tokens: int

class Placement:
    mesh: list[int]
    layout: Layout

class Plan:
    calls: dict[str, Placement]
    peak_bytes: int

class Workload:
    def __init__(
        self,
        rows: int,
        samples: int,
        prompt_tokens: int,
        completion_tokens: int,
        bfloat16: bool,
        trains: bool,
        has_reference: bool,
        optimizer_moments: int,
    ) -> None: ...

class Device:
    def __init__(self, free_bytes: int, efficient_tokens: int, is_fused: bool) -> None: ...

class Pins:
    def __init__(
        self,
        micro_batch_tokens: int | None = None,
        recompute: bool | None = None,
        cache_tokens: int | None = None,
    ) -> None: ...

def fit(model: Model, workload: Workload, device: Device, pins: Mapping[str, Pins]) -> Plan: ...

class Kernels:
    name: str
    device: torch.device
    bfloat16_is_faster: bool
    efficient_tokens: int
    is_fused: bool
    def __init__(self, device: torch.device, name: str) -> None: ...
    @staticmethod
    def available(device: torch.device) -> list[str]: ...

class Source:
    def __init__(
        self, shapes: Mapping[str, Sequence[int]], read: Callable[[str], torch.Tensor], version: int
    ) -> None: ...

class Storage:
    def __init__(self, bfloat16: bool, trainable: bool) -> None: ...

class Decoder:
    version: int
    def __init__(
        self, model: Model, kernels: Kernels, source: Source, storage: Storage
    ) -> None: ...
    def tensors(self) -> dict[str, torch.Tensor]: ...

def sequence_logits(decoder: Decoder, ids: Sequence[int]) -> torch.Tensor: ...

class Truncation:
    def __init__(self, top_k: int, top_p: float) -> None: ...

class Distribution:
    def __init__(
        self, temperature: float, truncation: Truncation, banned: Sequence[int]
    ) -> None: ...

class StopText:
    def __init__(self, window: int, is_in: Callable[[list[list[int]]], list[bool]]) -> None: ...

class Sampling:
    def __init__(
        self,
        seed: int,
        samples: int,
        max_new_tokens: int,
        distribution: Distribution,
        end_ids: Sequence[int],
        stop: StopText,
    ) -> None: ...

class Decay(enum.Enum):
    constant = ...
    linear = ...
    cosine = ...

class Method(enum.Enum):
    adamw = ...
    sgd = ...

class Aggregation(enum.Enum):
    token_mean = ...
    seq_mean_token_mean = ...
    seq_mean_token_sum = ...

class Schedule:
    def __init__(self, peak: float, decay: Decay, warmup_steps: int, steps: int) -> None: ...

class Optimization:
    def __init__(
        self, method: Method, schedule: Schedule, weight_decay: float, max_grad_norm: float
    ) -> None: ...

class Optimizer:
    def __init__(self, decoder: Decoder, settings: Optimization) -> None: ...
    def tensors(self) -> dict[str, torch.Tensor]: ...

class Span:
    name: str
    lane: int
    start: float
    end: float

class Trace:
    def now(self) -> float: ...
    def add(self, name: str, lane: int, start: float) -> None: ...
    def take(self) -> list[Span]: ...

class Monitor:
    def __init__(self, poll: Callable[[], None], trace: Trace | None) -> None: ...

class Front:
    def __init__(
        self,
        next_batch: Callable[[], Batch | None],
        request_rewards: Callable[[Group], None],
        receive_rewards: Callable[[], list[float | None] | None],
        monitor: Monitor,
    ) -> None: ...

class GrpoObjective:
    def __init__(
        self, aggregation: Aggregation, clip_low: float, clip_high: float, kl: float
    ) -> None: ...

class Grpo:
    def __init__(
        self, rows: int, updates: int, sampling: Sampling, objective: GrpoObjective
    ) -> None: ...

def run_grpo(
    policy: Decoder,
    optimizer: Optimizer,
    reference: Decoder | None,
    plan: Plan,
    settings: Grpo,
    front: Front,
    observe: Callable[[Record], None],
) -> None: ...
def evaluate(
    policy: Decoder, plan: Plan, sampling: Sampling, front: Front, observe: Callable[[Group], None]
) -> None: ...
