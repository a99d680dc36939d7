"""Defines `Job`, which opens a run's models, and loads them where its plan puts them."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig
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
from rollmesh.planning.calibration import describe_workers
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job_planner import JobPlanner
from rollmesh.planning.measurements import Measurements, StepWork, read_other_run
from rollmesh.planning.quantization import JobQuantization
from rollmesh.planning.step_description import ModelCall, SequenceLengths, StepShape
from rollmesh.planning.vision_tower import VisionTower
from rollmesh.system.progress import Progress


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
    planner: JobPlanner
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
        """Chooses the plan by which the models are loaded."""
        # No model reads the last token.
        self._limit_sequences(lengths.longest_prompt + lengths.longest_answer - 1)
        self.planner = JobPlanner(
            self.settings,
            calls,
            step,
            lengths,
            self._describe_nodes(),
            cpus=self._devices if self.device == "cpu" else None,
            bfloat16=self.bfloat16,
            has_own_cache=self.pretrained.model.has_own_cache,
            teacher_hidden=self.others["teacher"].model.hidden if "teacher" in self.others else 0,
        )
        self.planner.choose(self._earlier.placement, self._earlier.tp)

    @property
    def plan(self) -> core.Plan:
        return self.planner.plan

    def _describe_nodes(self) -> list[core.NodeGroup]:
        cap = (self.settings.memory_gib or math.inf) * 2**30
        reserved = self.tower.reserved_bytes
        if isinstance(self._place, ClusterSpec):
            return self._place.describe(
                cap, bfloat16=self.bfloat16, is_exact=self.is_exact, reserved=reserved
            )
        cap = max(1, min(cap, self._devices.free_bytes) - reserved)
        return describe_workers(
            self._place, self._devices, cap, bfloat16=self.bfloat16, is_exact=self.is_exact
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
