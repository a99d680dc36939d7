import enum
from collections.abc import Callable, Mapping, Sequence
from typing import overload

import torch

class Model:
    vocabulary: int
    max_positions: int
    scalar_head: bool
    tied: bool
    embedding_tokens: list[int]
    head_tokens: list[int]
    embedding_name: str
    head_name: str
    architecture: str

class DenseSizes:
    def __init__(
        self,
        layers: int,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        intermediate: int,
        vocabulary: int,
        gated: bool,
        tied: bool,
    ) -> None: ...

def with_scalar_head(model: Model) -> Model: ...
def with_lora(model: Model, rank: int, alpha: float) -> Model: ...
def with_trainable_tokens(model: Model, embedding: Sequence[int], head: Sequence[int]) -> Model: ...
def match_checkpoint(model: Model, stored: Mapping[str, Sequence[int]]) -> dict[str, str]: ...
def list_config_keys(model_type: str) -> list[str]: ...
def describe(config: Mapping[str, bool | int | float | str | list[str]]) -> Model: ...

class Prompt:
    row: int
    tokens: list[int]
    def __init__(self, row: int, tokens: Sequence[int]) -> None: ...

class Finish(enum.Enum):
    stop = ...
    length = ...

class Sample:
    tokens: list[int]
    mask: list[bool]
    log_probs: list[float]
    versions: list[int]
    finish: Finish
    reward: float | None
    old_log_probs: list[float]
    reference_log_probs: list[float]
    reference_sum: float
    values: list[float]
    advantages: list[float]
    advantage: float
    def __init__(self, tokens: Sequence[int], mask: Sequence[bool]) -> None: ...
    def copy(self) -> Sample: ...

class Group:
    step: int
    prompt: Prompt
    samples: list[Sample]  # changing one changes the group
    is_spare: bool
    def __init__(self, prompt: Prompt, samples: Sequence[Sample]) -> None: ...
    def count_tokens(self) -> int: ...

class Batch:
    def __init__(self, step: int, groups: Sequence[Group]) -> None: ...

class Turn:
    step: int
    row: int
    sample: int
    tokens: list[int]
    def __init__(self, step: int, row: int, sample: int, tokens: Sequence[int]) -> None: ...

class Record:
    step: int
    groups: list[Group]
    metrics: dict[str, float]

class MeshShape:
    dp: int
    pp: int
    tp: int
    def __init__(self, dp: int = 1, pp: int = 1, tp: int = 1) -> None: ...

class DeviceMesh:
    ranks: list[int]
    shape: MeshShape
    def __init__(self, ranks: Sequence[int], shape: MeshShape) -> None: ...

class CallOptions:
    shard_gradients: bool
    shard_weights: bool
    offload: bool
    micro_batch_tokens: int
    recompute: bool
    cache_tokens: int
    reuse_tokens: int

class Placement:
    mesh: DeviceMesh
    options: CallOptions
    def __init__(self, mesh: DeviceMesh = ..., options: CallOptions = ...) -> None: ...

class Plan:
    calls: dict[str, Placement]
    peak_bytes: int

class Tuning:
    constants: dict[str, float]
    def __init__(self, constants: Mapping[str, float]) -> None: ...

class Device:
    def __init__(
        self,
        free_bytes: int,
        efficient_tokens: int,
        is_fused: bool,
        flops: float,
        bandwidth: float,
        link: float,
        network: float,
        host_link: float,
        training: Tuning,
        generation: Tuning,
        is_exact: bool = False,
        message_link: float = 0,
        message_network: float = 0,
        host_bytes: float = ...,
    ) -> None: ...

class Nodes:
    count: int
    size: int
    def __init__(self, device: Device, count: int, size: int) -> None: ...

class Style:
    def __init__(
        self,
        value_bytes: float,
        splits_sequences: bool,
        stores_scores: bool,
        recomputed: float,
        sharding: int,
        interleave: int,
    ) -> None: ...

class Run:
    def __init__(
        self,
        model: DenseSizes,
        shape: MeshShape,
        node_size: int,
        batch: int,
        tokens: int,
        micro_batch: int,
        style: Style,
        new_tokens: int,
    ) -> None: ...

class Outcome:
    seconds: float
    peak_bytes: float
    fits: bool

def predict_run(run: Run, device: Device, tuning: Tuning) -> Outcome: ...

class ModelRole(enum.Enum):
    policy = ...
    reference = ...
    critic = ...
    reward = ...

class CallSpec:
    name: str
    kind: Work
    role: ModelRole
    weight_source: str

class GraphKind(enum.Enum):
    online = ...
    offline = ...
    evaluation = ...
    sampling = ...
    scoring = ...

class GraphSettings:
    def __init__(
        self,
        kind: GraphKind,
        *,
        has_reference: bool = False,
        has_critic: bool = False,
        has_lora: bool = False,
        has_eval_set: bool = False,
        has_turns: bool = False,
        kl_in_reward: bool = False,
        whitens: bool = False,
        streams: bool = True,
        max_staleness: int = 0,
        resample: int = 0,
        reward_models: Sequence[str] = ...,
    ) -> None: ...

def list_model_calls(algorithm: GraphSettings) -> list[CallSpec]: ...

class Workload:
    def __init__(
        self,
        rows: int,
        samples: int,
        prompt_tokens: int,
        completion_tokens: int,
        mean_prompt_tokens: float,
        mean_completion_tokens: float,
        bfloat16: bool,
        optimizer_moments: int,
        has_pairs: bool,
        reads_entropy: bool,
        updates: int,
        algorithm: GraphSettings,
    ) -> None: ...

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
        reuse_tokens: int | None = None,
    ) -> None: ...

class Work(enum.Enum):
    generate = ...
    score = ...
    train = ...

class Call:
    def __init__(
        self,
        name: str,
        work: Work,
        model: Model,
        pins: Pins,
        holder: str,
        aside: float,
        foreign_weights: int,
    ) -> None: ...

class Problem:
    def __init__(
        self,
        calls: Sequence[Call],
        workload: Workload,
        cluster: Sequence[Nodes],
        prefers_its_tp: bool,
    ) -> None: ...

class Activity(enum.Enum):
    work = ...
    update = ...
    reshard = ...
    offload = ...
    restore = ...

class Event:
    call: int
    activity: Activity
    step: int
    start: float
    end: float

class Timeline:
    step_seconds: float
    events: list[Event]

class CallForecast:
    name: str
    seconds: float
    resident_bytes: int
    peak_bytes: int
    is_in_step: bool

class Forecast:
    pinned_bytes: int
    plan: Plan
    calls: list[CallForecast]
    timeline: Timeline
    lower_bound_seconds: float

def fit(problem: Problem) -> Forecast: ...
def time_one_layout(problem: Problem, tp: int) -> float | None: ...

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
    def __init__(
        self, ranks: Sequence[int], generation: int, notes: Mapping[str, str], predecessors: int = 0
    ) -> None: ...

class Member:
    host: str
    address: str
    notes: dict[str, str]

CONTROLLER: int

class Membership:
    rank: int
    seat: int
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
def open_network_mailbox(
    membership: Membership, check: Callable[[], None], shares_memory: bool = True
) -> Mailbox: ...

class Pool:
    size: int
    def __init__(self, mailbox: Mailbox) -> None: ...
    def hosts(self) -> list[str]: ...
    def present(self) -> set[int]: ...
    def dismiss(self, worker: int) -> None: ...
    def abandon(self, reason: str) -> None: ...
    def stop_request(self) -> str | None: ...
    def trace_into(self, trace: Trace) -> None: ...
    def close(self, reason: str) -> None: ...

class WorkerGroup:
    def __init__(self, pool: Pool, placement: Placement = ...) -> None: ...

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
    def alarm_after_end(self, seconds: int) -> None: ...
    def ask_to_stop(self, reason: str) -> None: ...

class Hardware:
    def __init__(
        self,
        device: torch.device,
        free_bytes: int,
        has_bfloat16: bool,
        capture: Callable[[Callable[[], None]], Callable[[], None]] | None,
        host_bytes: int,
    ) -> None: ...

def serve(
    worker: Worker,
    open_device: Callable[[str], Hardware],
    open_tokenizer: Callable[[str], Callable[[list[list[int]]], list[str]]],
    open_classifier: Callable[[str], Callable[[list[list[int]]], list[list[float]]]],
    open_stage: Callable[[str], Callable[[Station], None]],
) -> None: ...
def available_kernels(device: torch.device) -> list[str]: ...

class PathUsage:
    fast: int
    plain: int
    failure: str

def count_fast_paths(pool: Pool) -> list[dict[str, PathUsage]]: ...

class Devices:
    type: str
    kernels: str
    bfloat16_is_faster: bool
    is_exact: bool
    host_bytes: int
    free_bytes: int
    efficient_tokens: int
    is_fused: bool

def open_devices(group: WorkerGroup, device: str, kernels: str) -> Devices: ...
def calibrate(pool: Pool, bfloat16: bool) -> dict[str, float]: ...

class Source:
    shapes: dict[str, list[int]]
    def __init__(
        self, shapes: Mapping[str, Sequence[int]], read: Callable[[str], torch.Tensor]
    ) -> None: ...
    def read(self, name: str) -> torch.Tensor: ...

def copy_weights(to: torch.Tensor, source: torch.Tensor) -> None: ...
def add_scalar_head(model: Model, source: Source) -> Source: ...
def draw_adapters(model: Model, base: Source, seed: int) -> Source: ...
def merge_adapters(model: Model, base: Source, adapters: Source) -> Source: ...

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
        base: HostedModel | None = None,
    ) -> None: ...
    def load(self, weights: Source, version: int) -> None: ...
    def add_optimizer(self, settings: Optimization) -> None: ...
    def offload(self, keep_weights: Sequence[int]) -> None: ...
    def restore(self) -> None: ...
    def unload(self) -> None: ...
    def weights(self) -> Source: ...
    def moments(self) -> Source: ...
    def load_moments(self, read: Callable[[str], torch.Tensor]) -> None: ...
    def logits(self, ids: Sequence[int]) -> torch.Tensor: ...

class Mirror:
    version: int
    def __init__(
        self, model: HostedModel, call: str, placement: Placement, lags: bool = False
    ) -> None: ...
    def add_tokenizer(self, tokenizer: str) -> None: ...
    def weights(self) -> Source: ...
    def load(self, weights: Source, version: int) -> None: ...
    def release(self) -> None: ...

class Scoring:
    def poll(self, timeout: float) -> list[list[float]] | None: ...

class Scorer:
    @overload
    def __init__(self, mirror: Mirror, distribution: Distribution) -> None: ...
    @overload
    def __init__(self, pool: Pool, classifier: str, placement: Placement) -> None: ...
    def submit(self, group: Group) -> Scoring: ...

class Truncation:
    def __init__(self, top_k: int, top_p: float) -> None: ...

class Distribution:
    @overload
    def __init__(self) -> None: ...
    @overload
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
        has_turns: bool,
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
    poll: Callable[[], None]
    def __init__(self, poll: Callable[[], None], trace: Trace | None) -> None: ...

class Front:
    request_rewards: Callable[[Group], None]
    receive_rewards: Callable[[], list[float | None] | None]
    request_reply: Callable[[Turn], None]
    receive_reply: Callable[[], Turn | None]
    def __init__(self, next_batch: Callable[[], Batch | None], monitor: Monitor) -> None: ...

class Divergence(enum.Enum):
    k1 = ...
    k2 = ...
    k3 = ...
    k3_weighted = ...
    k3_clamped = ...

class LossKind(enum.Enum):
    clipped = ...
    gspo = ...
    cispo = ...
    likelihood = ...
    weighted = ...
    sigmoid = ...
    ipo = ...
    ranking = ...

class Baseline(enum.Enum):
    group = ...
    leave_one_out = ...
    none = ...
    critic = ...

class Scale(enum.Enum):
    group = ...
    batch = ...
    none = ...

class Objective:
    def __init__(
        self,
        kind: LossKind,
        aggregation: Aggregation,
        scale: float,
        clip_low: float,
        clip_high: float,
        clip_dual: float,
        max_weight: float,
        kl: float,
        divergence: Divergence,
        entropy: float,
        beta: float,
    ) -> None: ...

class Range:
    def __init__(self, first: int, size: int) -> None: ...

class Estimator:
    def __init__(
        self,
        baseline: Baseline,
        scale: Scale,
        epsilon: float,
        gamma: float,
        gae_lambda: float,
        kl: float,
        divergence: Divergence,
        overlong: Range,
        overlong_penalty: float,
    ) -> None: ...

class Sums:
    loss: float
    denominator: float
    marks: int
    true_marks: int

class Online:
    def __init__(
        self,
        steps: Range,
        rows: int,
        updates: int,
        sampling: Sampling,
        estimator: Estimator,
        objective: Objective,
        value_clip: float,
        streams: bool,
        max_staleness: int,
        resample: int,
    ) -> None: ...

class OnlineModels:
    def __init__(
        self,
        policy: HostedModel,
        sampler: Mirror,
        reference: Mirror | None,
        critic: HostedModel | None,
        values: Mirror | None,
    ) -> None: ...

def run_online(
    models: OnlineModels, settings: Online, front: Front, observe: Callable[[Record], None]
) -> None: ...
def run_offline(
    model: HostedModel,
    objective: Objective,
    updates: int,
    front: Front,
    observe: Callable[[Record], None],
) -> None: ...
def evaluate(
    sampler: Mirror, sampling: Sampling, front: Front, observe: Callable[[Group], None]
) -> None: ...
def measure_losses(
    mirror: Mirror, objective: Objective, groups: Sequence[Group], check: Callable[[], None]
) -> list[Sums]: ...
def sample(
    sampler: Mirror, sampling: Sampling, batch: Batch, check: Callable[[], None]
) -> list[Group]: ...
def score(
    mirror: Mirror, distribution: Distribution, groups: Sequence[Group], check: Callable[[], None]
) -> list[list[list[float]]]: ...
def train_and_score(
    model: HostedModel,
    distribution: Distribution,
    objective: Objective,
    groups: Sequence[Group],
    waiting: Sequence[Group],
    step: int,
    check: Callable[[], None],
) -> tuple[dict[str, float], list[list[float]]]: ...
def train(
    model: HostedModel,
    distribution: Distribution,
    objective: Objective,
    groups: Sequence[Group],
    step: int,
    check: Callable[[], None],
) -> dict[str, float]: ...
def list_shapes(model: Model) -> dict[str, list[int]]: ...

class Replica:
    def __init__(
        self,
        model: Model,
        adapters: Sequence[Model],
        shape: MeshShape,
        bfloat16: bool,
        context: int,
        batch: int,
        cache_share: float,
        cache_tokens: int | None,
    ) -> None: ...

def fit_replica(
    replica: Replica, free_bytes: int, efficient_tokens: int, is_fused: bool
) -> CallOptions: ...

class Ending(enum.Enum):
    refused = ...
    failed = ...
    cancelled = ...

class Station:
    def receive(self, is_busy: bool) -> str: ...
    def take(self, visit: int) -> dict[str, torch.Tensor]: ...
    def begin(self, visit: int) -> None: ...
    def report(self, visit: int, value: str) -> None: ...
    def finish(self, visit: int, metadata: str, tensors: Mapping[str, torch.Tensor]) -> None: ...
    def end(self, visit: int, ending: Ending, reason: str) -> None: ...

class Program: ...

class Handover(enum.Enum):
    none = ...
    exports = ...
    imports = ...

class Language:
    def __init__(self, handover: Handover, banned: Sequence[int], tokenizer: str) -> None: ...

def make_language_program(
    model: HostedModel, adapters: Sequence[HostedModel], language: Language
) -> Program: ...
def load_hosted(group: WorkerGroup, description: str) -> Program: ...

class StageRules:
    def __init__(
        self, name: str, batch: int, ahead: int, least: int, most: int, resumes: bool
    ) -> None: ...

class Dispatch(enum.Enum):
    central = ...
    pull = ...

class Rules:
    def __init__(
        self,
        stages: Sequence[StageRules],
        dispatch: Dispatch,
        queue: int,
        buffer_bytes: int,
        replays: int,
        request_timeout: float,
        step_timeout: float,
        transfer_timeout: float,
        idle: float,
    ) -> None: ...

class StageStatus:
    wanted: int
    meshes: list[list[int]]
    figures: dict[str, float]

class Service:
    def __init__(self, pool: Pool, rules: Rules) -> None: ...
    def submit(self, metadata: str, tensors: Mapping[str, torch.Tensor]) -> int | None: ...
    def cancel(self, request: int) -> None: ...
    def add_replica(self, stage: int, program: Program) -> None: ...
    def give_up(self, stage: int, reason: str) -> None: ...
    def status(self) -> list[StageStatus]: ...
    def fileno(self) -> int: ...
    def take_events(self) -> list[tuple[int, str, str, dict[str, torch.Tensor]]]: ...
    def close(self) -> None: ...
