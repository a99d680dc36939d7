import enum
from collections.abc import Callable, Mapping, Sequence
from typing import overload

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
    dp: int
    pp: int
    tp: int
    shard_gradients: bool
    shard_weights: bool
    offload: bool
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
        workers: Sequence[int] | None = None,
        tp: int | None = None,
        pp: int | None = None,
        micro_batch_tokens: int | None = None,
        recompute: bool | None = None,
        shard_gradients: bool | None = None,
        shard_weights: bool | None = None,
        offload: bool | None = None,
        cache_tokens: int | None = None,
    ) -> None: ...

def fit(
    model: Model, workload: Workload, device: Device, workers: int, pins: Mapping[str, Pins]
) -> Plan: ...

class Server:
    port: int
    def __init__(self, address: str, port: int) -> None: ...
    def close(self) -> None: ...

class Rendezvous:
    def __init__(
        self,
        host: str,
        port: int,
        workers: int,
        token: str,
        version: str,
        interface: str,
        join_timeout: float,
        timeout: float,
    ) -> None: ...

class Candidate:
    def __init__(self, ranks: Sequence[int], generation: int, notes: Mapping[str, str]) -> None: ...

class Member:
    host: str
    address: str
    local_rank: int
    notes: dict[str, str]

CONTROLLER: int

class Membership:
    rank: int
    members: dict[int, Member]
    interface: str
    @staticmethod
    def lead(rendezvous: Rendezvous, check: Callable[[], None]) -> Membership: ...
    @staticmethod
    def join(
        rendezvous: Rendezvous, candidate: Candidate, check: Callable[[], None]
    ) -> Membership: ...
    def name(self, rank: int) -> str: ...
    def sign(self, text: str) -> str: ...
    def set(self, key: str, value: int) -> None: ...
    def get(self, key: str) -> int: ...

class Mailbox: ...

def make_local_mailboxes(workers: int) -> list[Mailbox]: ...
def open_network_mailbox(membership: Membership, check: Callable[[], None]) -> Mailbox: ...

class Pool:
    size: int
    def __init__(self, mailbox: Mailbox) -> None: ...
    def abandon(self, reason: str) -> None: ...
    def stop_request(self) -> str | None: ...
    def trace_into(self, trace: Trace) -> None: ...
    def close(self, reason: str) -> None: ...

class Worker:
    @overload
    def __init__(self, mailbox: Mailbox) -> None: ...
    @overload
    def __init__(
        self,
        mailbox: Mailbox,
        membership: Membership,
        make_backend: Callable[[object, int, int], object],
    ) -> None: ...
    def await_end(self, timeout: float) -> str | None: ...
    def ask_to_stop(self, reason: str) -> None: ...

class Hardware:
    def __init__(self, device: torch.device, free_bytes: int, has_bfloat16: bool) -> None: ...

def serve(
    worker: Worker,
    open_device: Callable[[str], Hardware],
    open_tokenizer: Callable[[str], Callable[[list[list[int]]], list[str]]],
) -> None: ...
def available_kernels(device: torch.device) -> list[str]: ...

class Devices:
    type: str
    kernels: str
    bfloat16_is_faster: bool
    free_bytes: int
    efficient_tokens: int
    is_fused: bool

def open_devices(pool: Pool, device: str, kernels: str) -> Devices: ...

class Source:
    shapes: dict[str, list[int]]
    def __init__(
        self, shapes: Mapping[str, Sequence[int]], read: Callable[[str], torch.Tensor]
    ) -> None: ...
    def read(self, name: str) -> torch.Tensor: ...

class HostedModel:
    version: int
    def __init__(
        self,
        pool: Pool,
        name: str,
        model: Model,
        placement: Placement,
        bfloat16: bool,
        trainable: bool,
    ) -> None: ...
    def load(self, weights: Source, version: int) -> None: ...
    def add_optimizer(self, settings: Optimization) -> None: ...
    def offload(self, keep_weights: Sequence[int]) -> None: ...
    def weights(self) -> Source: ...
    def moments(self) -> Source: ...
    def load_moments(self, read: Callable[[str], torch.Tensor]) -> None: ...
    def logits(self, ids: Sequence[int]) -> torch.Tensor: ...

class Sampler:
    def __init__(self, model: HostedModel, placement: Placement) -> None: ...
    def add_tokenizer(self, tokenizer: str) -> None: ...

class Truncation:
    def __init__(self, top_k: int, top_p: float) -> None: ...

class Distribution:
    def __init__(
        self, temperature: float, truncation: Truncation, banned: Sequence[int]
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        seed: int,
        samples: int,
        max_new_tokens: int,
        distribution: Distribution,
        end_ids: Sequence[int],
        stops: Sequence[str],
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
    policy: HostedModel,
    sampler: Sampler,
    reference: HostedModel | None,
    plan: Plan,
    settings: Grpo,
    front: Front,
    observe: Callable[[Record], None],
) -> None: ...
def evaluate(
    sampler: Sampler,
    sampling: Sampling,
    front: Front,
    observe: Callable[[Group], None],
) -> None: ...
