"""Defines `Job`, which plans where each model call runs and then loads models accordingly."""

import contextlib
import dataclasses
import datetime
import functools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig, list_layout_keys
from rollmesh.config.recipe import ModelImpl, Recipe, Settings
from rollmesh.data.grammars.compiler import GrammarCompiler, OutputFormat
from rollmesh.data.grammars.sampling_format import read_sampling_format
from rollmesh.data.model_tokenizer import open_tokenizer
from rollmesh.data.prompts import room_for_prompts
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.adapters import is_adapter
from rollmesh.models.frozen_model import describe_frozen, load_frozen
from rollmesh.models.lora_choice import choose_layout, continue_layout
from rollmesh.models.lora_layout import LoraLayout
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import Pretrained
from rollmesh.models.run_models import find_model
from rollmesh.models.transformers_pretrained import ASKED_FOR, open_pretrained
from rollmesh.planning import cpu_tp
from rollmesh.planning.calibration import describe_workers
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.measurements import Measurements, StepWork, read_other_run
from rollmesh.planning.quantization import JobQuantization, describe_quantized
from rollmesh.planning.vision_tower import VisionTower
from rollmesh.system.progress import Progress


class StepShape(NamedTuple):
    """The batch structure of one training step, as far as it affects the plan."""

    rows: int  # prompts or examples per step
    samples: int  # sequences per row
    algorithm: core.GraphSettings  # decides the graph that the planner simulates
    has_pairs: bool = False  # a row is a chosen and rejected pair, which stays together
    updates: int = 1  # optimizer updates in each pass over the step's batch
    iterations: int = 1  # passes over the batch


class SequenceLengths(NamedTuple):
    """Lengths in tokens. The longest determine the memory, and the means determine the time."""

    longest_prompt: int
    mean_prompt: float
    longest_answer: int
    mean_answer: float
    answer_stddev: float | None = None  # without it, the planner assumes a usual spread


class ModelCall(NamedTuple):
    """One use of a model that the planner must place, such as generation or training.

    The first word of `name` is the call's key in the recipe's `placement` section. Further calls
    with the same key are numbered, as in "reward 2".
    """

    name: str
    model: core.ModelSpec
    kind: core.CallKind = core.CallKind.score
    weight_source: str = ""  # the earlier call that trains the weights which this one reads
    # If above 0, the call runs before or between training steps, as evaluation does. Its work,
    # averaged over the steps, is then this fraction of one step's rows.
    off_step_share: float = 0
    # If above 0, the model is a sequence classifier with this many parameters. It runs outside the
    # engine, and cannot be sharded.
    classifier_params: int = 0

    def to_core(self, placement: PlacementConfig) -> core.ModelCall:
        """Returns the planner's form of the call, with the settings that `placement` pins."""
        key = self.name.split()[0]
        pins = core.PinnedSettings()
        if own := getattr(placement, key):
            pins = core.PinnedSettings(
                own.ranks, **own.model_dump(include=set(list_layout_keys(key)))
            )
        return core.ModelCall(
            self.name,
            self.kind,
            self.model,
            pins,
            self.weight_source,
            self.off_step_share,
            self.classifier_params,
        )


@dataclasses.dataclass(frozen=True)
class ResumedChoices:
    """The choices that a run made when it first started, and that it keeps when it resumes."""

    placement: PlacementConfig | None = None  # reused only if it still fits
    dtype: str | None = None
    started: datetime.datetime | None = None
    # The commit of each hub model, by the model's name.
    commits: Mapping[str, str] = dataclasses.field(default_factory=dict)
    model_impl: ModelImpl | None = None
    sequence_limit: int | None = None
    planned_work: StepWork | None = None  # the measured lengths that `placement` was chosen for
    measurements: Measurements | None = None  # of the steps so far
    tp: int | None = None  # that of `train`, which a CPU keeps even if it plans again


class Job:
    """A run's model, devices and plan. The plan is made before any weights are loaded."""

    # `make_plan` sets these attributes.
    problem: core.Problem
    forecast: core.Forecast
    plan: core.Plan
    calls: Sequence[ModelCall]
    step: StepShape
    lengths: SequenceLengths
    search_seconds: float
    _nodes: list[core.NodeGroup]
    sequence_limit: int  # decides LongRoPE's frequencies

    def __init__(
        self,
        settings: Settings,
        place: core.WorkerPool | ClusterSpec,
        earlier: ResumedChoices | None = None,
        *,
        trains: bool = True,
    ) -> None:
        """`place` is the pool of running workers, or a `ClusterSpec` if the job is only planned.
        Without `trains`, the job only evaluates."""
        self.settings = settings
        self._earlier = earlier = earlier or ResumedChoices()
        # Chat templates see this as the current time, also after resuming.
        self.started = earlier.started or datetime.datetime.now()
        self.progress = Progress()
        self.measurements = measured = earlier.measurements
        if not measured and trains and isinstance(settings, Recipe) and settings.plan.from_run:
            self.measurements = measured = read_other_run(settings.plan.from_run)
        # A kept placement keeps its lengths too, since they size a recurrent model's micro-batches.
        newest = measured.work if measured else None
        self.planned_work = earlier.planned_work if earlier.placement else newest
        self.quantization = JobQuantization(settings, self.progress.warn, trains=trains)
        is_kept = earlier.model_impl and earlier.model_impl != settings.model_impl
        self._model_files: dict[str, ModelFiles] = {}
        pretrained = self.open_model(
            settings.model,
            settings.revision,
            earlier.model_impl or settings.model_impl,
            "the run began with it" if is_kept else ASKED_FOR,
        )
        self.pretrained = self.quantization.apply("base", pretrained)
        if settings.loss.router_aux_loss_coef and not self.pretrained.model.has_experts:
            is_native = self.pretrained.model_impl == "native"
            raise InputError(
                "`loss.router_aux_loss_coef` needs a native model with experts, but "
                f"{settings.model} "
                + ("has none. " if is_native else "runs with `model_impl: transformers`. ")
                + "Remove the key."
            )
        if settings.tokenizer:
            self.pretrained = self.pretrained.with_tokenizer_of(self.open_files(settings.tokenizer))
        self.others: dict[str, Pretrained] = {}  # the models of `open_others`, by their keys
        self._relayed_workers: set[int] = set()  # those that `load` has named
        self.workers = place.size
        self._place = place
        if isinstance(place, ClusterSpec):
            self.device, is_faster = "cuda", place.has_own_kernels
            self.kernels = "cuda" if place.has_own_kernels else "reference"
            self.is_exact = place.is_exact  # whether the sampler and the trainer agree bit for bit
        else:
            self._devices = devices = core.open_devices(
                core.WorkerGroup(place), settings.device, settings.kernels
            )
            self.device, self.kernels, is_faster = (
                devices.type,
                devices.kernels,
                devices.bfloat16_is_faster,
            )
            self.is_exact = devices.is_exact
            if devices.warning:
                self.progress.warn(devices.warning)
        self.is_exact &= self.pretrained.model_impl == "native"
        dtype = earlier.dtype or settings.dtype
        self.bfloat16 = is_faster if dtype == "auto" else dtype == "bfloat16"
        self.tower = VisionTower(self.pretrained, self.device, self.dtype)

    @property
    def has_workers(self) -> bool:
        return isinstance(self._place, core.WorkerPool)

    @property
    def optimizer_moments(self) -> int:
        return 2 if self.settings.optimizer.name == "adamw" else 0

    @property
    def pool(self) -> core.WorkerPool:
        assert isinstance(self._place, core.WorkerPool)
        return self._place

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return open_tokenizer(self.pretrained, self.settings, self.started, self.open_files)

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def open_files(self, name: str) -> ModelFiles:
        """Returns the files of a model. A hub model stays at the commit that the run began with."""
        if name not in self._model_files:
            revision = self._earlier.commits.get(name, "main")
            self._model_files[name] = ModelFiles(find_model(name), revision=revision)
        return self._model_files[name]

    def open_model(
        self,
        name: str,
        revision: str = "main",
        model_impl: ModelImpl = "auto",
        cause: str = ASKED_FOR,
    ) -> Pretrained:
        """Opens a model or an adapter, at the commits that the run began with."""
        commits = self._earlier.commits
        model = open_pretrained(
            name,
            commits.get(name, revision),
            model_impl=model_impl,
            trust_remote_code=self.settings.trust_remote_code,
            cause=cause,
            base_revision=commits.get(_name_base(name)),
        )
        self._model_files.setdefault(name, (model.adapter or model).files)
        if model.adapter:
            self._model_files.setdefault(_name_base(name), model.files)
        if model.notice:
            self.progress.say(model.notice)
        return model

    def is_adapter(self, name: str) -> bool:
        return is_adapter(find_model(name), self._earlier.commits.get(name, "main"))

    def list_local_files(self, name: str) -> dict[str, Path]:
        """Returns a model's `local_files`. Those of an adapter's base have the prefix "base/"."""
        found: dict[str, Path] = {}
        sources = {"": self.open_files(name), "base/": self._model_files.get(_name_base(name))}
        for prefix, source in sources.items():
            if source:
                with source.prefixing_errors():
                    found |= {prefix + key: path for key, path in source.local_files().items()}
        return found

    def open_others(self, recipe: Recipe) -> None:
        """Opens the recipe's teacher and its reference."""
        for key, name in recipe.other_models.items():
            model = self.open_model(name, recipe.revisions[key])
            self.others[key] = self.quantization.apply(key, model)

    @property
    def reference(self) -> Pretrained:
        """The model that `reference` names, or else the starting one in the reference's format."""
        if "reference" in self.others or not self.quantization.is_set("reference"):
            return self.others.get("reference", self.pretrained)
        return self.quantization.apply("reference", self.pretrained)

    @functools.cached_property
    def has_other_reference(self) -> bool:
        """Whether the reference model differs from the policy before its first update."""
        return (
            "reference" in self.others
            or self.reference.quantization != self.pretrained.quantization
        )

    @functools.cached_property
    def is_base_the_reference(self) -> bool:
        """Whether the frozen base of the policy's LoRA serves as the reference model."""
        adapter = self.pretrained.adapter
        has_base = self.settings.lora is not None and not self.has_other_reference
        return has_base and (adapter is None or adapter.is_identity)

    @functools.cached_property
    def lora(self) -> LoraLayout | None:
        """The adapter that the job trains. If the model is an adapter, the job continues that."""
        settings, model = self.settings, self.pretrained.model
        if not settings.lora:
            return None
        recipe = settings if isinstance(settings, Recipe) else None
        if recipe and recipe.algorithm == "reward":
            model = core.with_scalar_head(model)
        if adapter := self.pretrained.adapter:
            layout = continue_layout(settings.lora, adapter.layout, model)
        else:
            layout = choose_layout(settings.lora, model)
        # A sampled completion is trained by the very policy that sampled it.
        is_offline = recipe and not recipe.is_online
        return layout if is_offline else dataclasses.replace(layout, dropout=0)

    def open_base(self) -> Pretrained:
        """Returns the weights that training starts from, which stay frozen under LoRA."""
        lora = self.lora
        return self.pretrained.as_base(untied=lora.is_untied) if lora else self.pretrained

    @property
    def max_positions(self) -> int:
        """The longest sequence that every language model of the job can read."""
        return min(each.model.max_positions for each in (self.pretrained, *self.others.values()))

    def list_commits(self) -> dict[str, str]:
        """Returns the commit of each hub model that the job has opened, by name."""
        return {name: each.commit for name, each in self._model_files.items() if each.commit}

    def describe(self, *, scalar_head: bool = False, adapted: bool = True) -> core.ModelSpec:
        """Returns the model's spec. With `adapted`, it is the model that trains, with the
        recipe's LoRA adapters, and otherwise the frozen starting model."""
        source = self.open_base() if adapted else self.pretrained
        model = describe_frozen(source)
        if model.scalar_head and not scalar_head:
            raise InputError(
                f"model {self.settings.model} is a reward model, and writes no text. Give a "
                "language model, and name this one in `reward.model`."
            )
        if scalar_head:
            model = core.with_scalar_head(model)
        if self.settings.optimizer.freeze_padding:
            model = core.with_padding_token(model, self.pretrained.padding_token)
        return self.lora.apply(model, self.settings.seed) if adapted and self.lora else model

    @functools.cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer)

    @functools.cached_property
    def output_format(self) -> OutputFormat | None:
        return read_sampling_format(self.settings.sampling)

    @functools.cached_property
    def grammar(self) -> str:
        """The grammar of `output_format`, or "" without one."""
        if not (answer := self.output_format):
            return ""
        try:
            return self.grammar_compiler.for_text(answer)
        except InputError as error:
            raise InputError(f"`sampling.{answer.kind}`: {error}") from None

    def room_for_prompts(self, limit: int | None) -> int:
        return room_for_prompts(self.settings, self.max_positions, limit)

    def load_tower(self) -> None:
        """Loads the vision tower where the plan puts it, if memory was reserved for it."""
        self.tower.load(self.pool, self.plan, self.tokenizer)

    def make_plan(
        self, calls: Sequence[ModelCall], step: StepShape, lengths: SequenceLengths
    ) -> None:
        """Searches for the fastest plan that fits. A resumed run tries its old placement first."""
        self.calls, self.step, self.lengths = calls, step, lengths
        # No model reads the last token.
        self._limit_sequences(lengths.longest_prompt + lengths.longest_answer - 1)
        cap = (self.settings.memory_gib or math.inf) * 2**30
        reserved = self.tower.reserved_bytes
        if isinstance(self._place, ClusterSpec):
            self._nodes = self._place.describe(
                cap, bfloat16=self.bfloat16, is_exact=self.is_exact, reserved=reserved
            )
        else:
            cap = max(1, min(cap, self._devices.free_bytes) - reserved)
            self._nodes = describe_workers(
                self._place, self._devices, cap, bfloat16=self.bfloat16, is_exact=self.is_exact
            )
        if self._earlier.placement:
            with contextlib.suppress(InputError):
                self._search(self._earlier.placement)
                return
        if (tp := self._choose_cpu_tp()) > 1:
            with contextlib.suppress(InputError):
                self._search(cpu_tp.with_train(self.settings.placement, tp=tp))
                return
        self._search(self.settings.placement)

    def _choose_cpu_tp(self) -> int:
        """Returns 1 to leave tp to the search, which on CPUs uses it only if nothing else fits."""
        placement = self.settings.placement
        # The sizes of a `Policy`'s steps are only guesses.
        is_run = isinstance(self.settings, Recipe) and self.calls[0].name == "train"
        if self.device != "cpu" or not is_run or not cpu_tp.leaves_tp_open(placement):
            return 1
        make_problem = functools.partial(self.make_problem, self.step, self.lengths)
        return self._earlier.tp or cpu_tp.choose_tp(
            make_problem, placement, self._devices, self._nodes, bfloat16=self.bfloat16
        )

    def _limit_sequences(self, longest: int) -> None:
        """A resumed run keeps LongRoPE's frequencies, even if its lengths have changed."""
        self.sequence_limit = self._earlier.sequence_limit or longest
        short = self.pretrained.find_short_context()
        if short and self.sequence_limit <= short < longest:
            raise InputError(
                f"the run began with LongRoPE's frequencies for up to {short} tokens, but its "
                f"sequences may now have {longest}. Shorten them, or choose another `output`."
            )
        for each in (self.pretrained, *self.others.values()):
            each.limit_sequences(self.sequence_limit)

    def _search(self, placement: PlacementConfig) -> None:
        start = time.perf_counter()
        problem = self.make_problem(self.step, self.lengths, placement)
        self.adopt(problem, core.find_plan(problem))
        self.search_seconds = time.perf_counter() - start

    def adopt(self, problem: core.Problem, forecast: core.Forecast) -> None:
        """Makes this the plan by which models are loaded from now on."""
        self.problem, self.forecast, self.plan = problem, forecast, forecast.plan

    def make_problem(
        self,
        step: StepShape,
        lengths: SequenceLengths,
        placement: PlacementConfig,
        nodes: list[core.NodeGroup] | None = None,
        *,
        prefers_default_tp: bool = False,
    ) -> core.Problem:
        """Describes the job to the planner, by default on the nodes that `make_plan` found."""
        settings, copies = self.settings, 1
        if self.pretrained.model.has_own_cache:
            # Every sample has a copy of its prompt, and only the samples of a pair stay together.
            copies = 2 if step.has_pairs else 1
            step = step._replace(rows=math.ceil(step.rows * step.samples / copies), samples=copies)
        workload = core.Workload(
            prompt_tokens=copies * lengths.longest_prompt,
            completion_tokens=lengths.longest_answer,
            mean_prompt_tokens=copies * lengths.mean_prompt,
            mean_completion_tokens=lengths.mean_answer,
            completion_stddev=lengths.answer_stddev,
            bfloat16=self.bfloat16,
            optimizer_moments=self.optimizer_moments,
            reads_entropy=settings.loss.entropy != 0,
            has_sampling_masks=settings.sampling.restricts_tokens,
            has_balancing_loss=settings.loss.router_aux_loss_coef > 0,
            teacher_hidden=self.others["teacher"].model.hidden if "teacher" in self.others else 0,
            **step._asdict(),
        )
        calls = [call.to_core(placement) for call in self.calls]
        return core.Problem(
            calls,
            workload,
            nodes or self._nodes,
            prefers_default_tp or self.device == "cpu",
            has_memory_cap=settings.memory_gib is not None,
        )

    def announce(self) -> None:
        """Prints the dtype, the device and the predicted memory, and where each call runs."""
        count = self.workers
        self.progress.say(
            f"{self.settings.model} in {self.dtype} on {self.device} ("
            f"{self.pretrained.model_impl}, {self.kernels} kernels), with up to "
            f"{self.plan.peak_bytes / 2**30:.3g} GiB of tensors"
            + (f" on each of {count} workers" if count > 1 else "")
        )
        owners = {call.name: call.model for call in self.calls if not call.weight_source}
        if quantized := describe_quantized(owners):
            self.progress.say(f"quantised: {quantized}")
        if gib := self.forecast.host_bytes / 2**30:
            place = "a file in TMPDIR" if self.device == "cpu" else "host memory"
            self.progress.say(f"a worker offloads up to {gib:.3g} GiB to {place}")
        for each in self.forecast.calls:
            if each.cuts_sequences:
                tokens = self.plan.calls[each.name].options.micro_batch_tokens
                self.progress.say(
                    f"{each.name}: the longest sequences are computed in chunks, of up to "
                    f"{tokens:,} tokens on a worker"
                )
        if gib := self.tower.reserved_bytes / 2**30:
            self.progress.say(f"the frozen vision tower takes up to {gib:.2g} GiB more")
        for name in self.plan.calls if count > 1 else ():
            self.progress.say(f"{name}: {self.describe_mesh(name)}")

    def describe_mesh(self, call: str) -> str:
        mesh = self.plan.calls[call].mesh
        shape, is_everywhere = mesh.shape, len(mesh.ranks) == self.workers
        return (
            f"dp {shape.dp}, pp {shape.pp}, tp {shape.tp}"
            + (f", cp {shape.cp}" if shape.cp > 1 else "")
            + (f", ep {shape.ep} on " if shape.ep > 1 else " on ")
            + ("all workers" if is_everywhere else f"workers {name_workers(mesh.ranks)}")
        )

    def load_frozen(
        self, call: str, name: str, source: Pretrained, *, scalar_head: bool = False
    ) -> core.DistributedModel:
        """Loads a model that is not trained, on the workers that the plan gives to `call`."""
        return load_frozen(
            self.pool,
            name,
            source,
            self.plan.calls[call],
            bfloat16=self.bfloat16,
            scalar_head=scalar_head,
            load=self.load,
        )

    def load(self, model: core.DistributedModel, weights: core.StateDict, version: int) -> None:
        """Loads weights onto a model's workers, and names those that took the slower way."""
        if relayed := model.load(weights, version) - self._relayed_workers:
            self._relayed_workers |= relayed
            workers = f"worker{'s' * (len(relayed) > 1)} {name_workers(sorted(relayed))}"
            self.progress.say(
                f"{workers} cannot reach the weight files, so the controller sent the weights. A "
                "shared disk is faster."
            )

    def open_replica(
        self, call: str, model: core.DistributedModel, *, may_be_stale: bool = False
    ) -> core.WeightReplica:
        """Returns `model`'s weights in the layout of `call`.

        With `may_be_stale`, as under `max_staleness`, the weights are a separate copy even if the
        layouts match, so that they can be read while `model` is trained.
        """
        replica = core.WeightReplica(model, call, self.plan.calls[call], may_be_stale)
        settings = self.settings
        has_agent = isinstance(settings, Recipe) and settings.agent
        if call == "generate" and (settings.sampling.stop or self.grammar or has_agent):
            replica.add_tokenizer(self.tokenizer.to_json())
        return replica


def _name_base(adapter: str) -> str:
    """Names an adapter's base apart from the same model as an input, whose revision may differ."""
    return f"base of {adapter}"


def name_workers(ranks: Sequence[int]) -> str:
    """Formats ranks as "0-3" if they are consecutive, and otherwise as "0,2,5"."""
    is_contiguous = len(ranks) > 1 and list(ranks) == list(range(ranks[0], ranks[-1] + 1))
    return f"{ranks[0]}-{ranks[-1]}" if is_contiguous else ",".join(map(str, ranks))
