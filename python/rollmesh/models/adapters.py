"""Reads and writes LoRA adapters in PEFT's format."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import torch

from rollmesh._engine import core
from rollmesh.config.training import LoraConfig
from rollmesh.errors import InputError
from rollmesh.models import expert_adapters
from rollmesh.models.config_keys import check_adapter_keys
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import ADAPTER_CONFIG, Pretrained
from rollmesh.models.tensor_files import open_tensors, save_tensors

STEM = "adapter_model"
_PREFIX = "base_model.model."
_TRAINABLE_TOKENS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_MERGE = "Merge the adapter into its model, and serve that."
# These are the values of `init_lora_weights` that leave the base weights unchanged. Others, such as
# PiSSA and OLoRA, modify them.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, pydantic.Field(ge=1, le=2**16)]
T = TypeVar("T")


def save_adapters(
    trained: core.DistributedModel,
    model: core.ModelSpec,
    lora: LoraConfig,
    base: Pretrained,
    folder: Path,
) -> None:
    adapters = expert_adapters.to_peft(trained.weights())
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.files.commit,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        **_list_targets(model),
        "modules_to_save": ["score"] if model.scalar_head else None,
        "fan_in_fan_out": base.config.model_type == "gpt2",
    }
    if base.needs_full_lora_targets:
        adapted = (name.removeprefix(_PREFIX).partition(".lora_A.") for name in adapters.shapes)
        config["target_modules"] = [module for module, found, _ in adapted if found]
    if model.text_model_prefix:
        names = {model.transformers_name(name): name for name in adapters.shapes}
        adapters = core.rename_tensors(adapters, names)
    if model.text_model_prefix and not model.scalar_head:
        # AutoModelForCausalLM has no class for some of these models, and only the language model's
        # for others. PEFT reads `auto_mapping` only if there is no task.
        mapping = {"base_model_class": model.transformers_class, "parent_library": "transformers"}
        config |= {"task_type": None, "auto_mapping": mapping}
    if model.embedding_tokens:
        rows = {model.embedding_name: model.embedding_tokens, model.lm_head_name: model.head_tokens}
        config["trainable_token_indices"] = {
            name.split(".")[-2]: ids for name, ids in rows.items() if ids
        }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    save_tensors(adapters, torch.float32, folder, STEM, trained.group, in_shards=False)


def _list_targets(model: core.ModelSpec) -> dict[str, Any]:
    """Returns the keys of adapter_config.json that say what the model's adapter covers."""
    shapes = core.list_stored_shapes(model)
    modules = [
        _module_of(model.transformers_name(name))
        for name, shape in shapes.items()
        if ".lora_A." in name and not expert_adapters.is_stacked(shape)
    ]
    names = sorted({module.rpartition(".")[2] for module in modules})
    keys: dict[str, Any] = {"target_modules": names}
    if model.has_experts:
        # PEFT would take a bare name such as `down_proj` to mean the experts too.
        keys["target_modules"] = modules
    elif model.text_model_prefix:
        # A list of bare names would also match the vision tower's modules.
        keys["target_modules"] = rf"{re.escape(model.text_model_prefix)}.*\.({'|'.join(names)})"
    if any(map(expert_adapters.is_stacked, shapes.values())):
        keys["target_parameters"] = expert_adapters.TARGET_PARAMETERS
    return keys


def _module_of(factor: str) -> str:
    return factor.removeprefix(_PREFIX).rpartition(".lora_")[0]


def open_saved_adapter(folder: Path, model: core.ModelSpec) -> core.StateDict:
    """Returns the weights that `save_adapters` wrote, in the engine's layout."""
    stored = open_tensors([folder / f"{STEM}.safetensors"])
    shapes = core.list_stored_shapes(model)
    return expert_adapters.from_peft(
        stored, {model.transformers_name(name): shape for name, shape in shapes.items()}
    )


def read_trainable_tokens(folder: Path, model: core.ModelSpec) -> list[int]:
    """Returns the ids of the trainable embedding rows of an adapter that `save_adapters` wrote."""
    return _AdapterConfig.read(ModelFiles(str(folder), "adapter", ADAPTER_CONFIG)).list_tokens(
        model
    )[0]


class _AdapterConfig(pydantic.BaseModel, strict=True):
    """The keys of adapter_config.json that Rollmesh implements. `stored` is the whole file."""

    peft_type: Literal["LORA"]
    r: _Rank
    lora_alpha: pydantic.FiniteFloat
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None
    target_modules: list[str] | str | None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    task_type: str | None = None
    use_rslora: bool | None = False
    init_lora_weights: bool | str = True
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    stored: Mapping[str, Any]

    @classmethod
    def read(cls, files: ModelFiles) -> "_AdapterConfig":
        stored = files.read_json(ADAPTER_CONFIG)
        if stored is None:
            raise InputError(
                f"there is no {ADAPTER_CONFIG}. Give a run's adapter/ folder, or one of PEFT's."
            )
        try:
            return cls.model_validate(stored | {"stored": stored})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"it is no LoRA that Rollmesh reads (`{first['loc'][0]}`: {first['msg']}). {_MERGE}"
            ) from None

    def check_servable(self) -> None:
        if self.init_lora_weights not in _SUPPORTED_INITS:
            raise InputError(
                f"`init_lora_weights` is {self.init_lora_weights}, so it was trained on changed "
                f"base weights. {_MERGE} Or have PEFT convert it to a plain LoRA, with "
                "`path_initial_model_for_weight_conversion`."
            )
        if self.task_type not in (None, "CAUSAL_LM"):
            raise InputError(
                f"`task_type` is {self.task_type}, so it writes no text. Give a language model's "
                "adapter."
            )
        check_adapter_keys(self.stored)

    def list_tokens(self, model: core.ModelSpec) -> tuple[list[int], list[int]]:
        """Returns the trainable token ids of the embedding, and those of an untied head.

        Each list is in the order in which the adapter stores its rows.
        """
        given = self.trainable_token_indices or {}
        modules = [
            name.removesuffix(".weight") for name in (model.embedding_name, model.lm_head_name)
        ]
        if isinstance(given, list):
            given = {modules[0]: given}
        found: dict[str, list[int]] = {}
        for key, ids in given.items():
            module = next(
                (
                    module
                    for module in modules
                    if any(name.endswith(key) for name in model.list_stored_names(module))
                ),
                None,
            )
            if module is None or module in found:
                raise InputError(
                    f"`trainable_token_indices` names {key}, but only the embedding and the head "
                    f"may come, once each. {_MERGE}"
                )
            if len(set(ids)) < len(ids) or not all(0 <= each < model.vocabulary for each in ids):
                raise InputError(
                    "`trainable_token_indices` has an id twice, or one outside the model's "
                    f"{model.vocabulary}. {_MERGE}"
                )
            found[module] = ids
        embedding, head = (found.get(module, []) for module in modules)
        if model.is_tied and head not in ([], embedding):
            raise InputError(
                "`trainable_token_indices` gives the head other ids than the embedding, to which "
                "it is tied. Untie the model, merge the adapter into it, and serve that."
            )
        return embedding, [] if model.is_tied else head

    def rank_of(self, module: str) -> int:
        return _look_up(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        """Returns the factor by which PEFT multiplies the product of a module's A and B."""
        alpha, rank = _look_up(self.alpha_pattern, module, self.lora_alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_experts(self, weight: str) -> bool:
        """Returns whether PEFT would adapt a stacked weight like `...mlp.experts.down_proj`."""
        return _matches(self.target_parameters or [], weight)

    def targets(self, module: str) -> bool:
        """Returns whether PEFT would adapt a linear layer like `model.layers.0.mlp.up_proj`."""
        if self.exclude_modules and _matches(self.exclude_modules, module):
            return False
        targets, layers = self.target_modules or [], self.layers_to_transform
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _matches(targets, module)
        if module in targets or layers in (None, []):
            return _matches(targets, module)
        stack, index = next(
            pair for pair in itertools.pairwise(module.split(".")) if pair[1].isdigit()
        )
        patterns = self.layers_pattern or [stack]
        return (
            _matches(targets, module)
            and int(index) in (layers if isinstance(layers, list) else [layers])
            and any(
                _matches(rf"(.*\.)?(?:{pattern})", module.partition(f".{index}.")[0])
                for pattern in (patterns if isinstance(patterns, list) else [patterns])
            )
        )


def _matches(wanted: list[str] | str, module: str) -> bool:
    """Matches a module name as PEFT does: a list holds suffixes, and a string is a regex."""
    if isinstance(wanted, list):
        return any(f".{module}".endswith(f".{name}") for name in wanted)
    try:
        return re.fullmatch(wanted, module) is not None
    except re.error as error:
        raise InputError(
            f"{ADAPTER_CONFIG}: {wanted} is no pattern ({error}). Correct it."
        ) from None


def _look_up(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the end of a module's name."""
    found = (
        value for key, value in (patterns or {}).items() if _matches(rf"(.*\.)?({key})", module)
    )
    return next(found, default)


def _rank_axis(factor: str) -> int:
    return -2 if ".lora_A." in factor else -1


class LoraAdapter:
    """An adapter saved by PEFT or by a run. Constructing it checks the config but no weights.

    `pretrained` is the base model with the tokenizer and EOS ids that the adapter was trained with.

    The engine gives all of an adapter's modules one rank and one scale. If the adapter's differ,
    the engine gets the largest rank, to which the other factors are padded with zeros, and a scale
    of 1, with each module's own scale multiplied into its B.
    """

    def __init__(self, name: str, base: Pretrained) -> None:
        self.files = ModelFiles(name, "adapter", ADAPTER_CONFIG)
        with self.files.prefixing_errors():
            self._config = config = _AdapterConfig.read(self.files)
            config.check_servable()
            embedding, head = config.list_tokens(base.model)
            has_experts = bool(config.target_parameters)
            alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
            adapted = core.with_lora(base.model, config.r, alpha, has_experts)
            modules = {
                name: _module_of(adapted.transformers_name(name))
                for name in core.list_stored_shapes(adapted)
                if ".lora_" in name and (config.rank_pattern or config.alpha_pattern)
            }
            self._scales = {name: config.scale_of(module) for name, module in modules.items()}
            if modules:
                rank = max(map(config.rank_of, modules.values()))
                adapted = core.with_lora(base.model, rank, rank, has_experts)
            self.model = core.with_trainable_tokens(adapted, sorted(embedding), sorted(head))
            self._shapes = core.list_stored_shapes(self.model)
            self._own_shapes = {name: list(shape) for name, shape in self._shapes.items()}
            for name, module in modules.items():
                self._own_shapes[name][_rank_axis(name)] = config.rank_of(module)
            self._stacked = {
                name: shape
                for name, shape in self._own_shapes.items()
                if expert_adapters.is_stacked(shape)
                and config.targets_experts(_module_of(self.model.transformers_name(name)))
            }
            has_tokenizer = self.files.find("tokenizer_config.json")
        # The engine wants trainable token rows sorted by id, but PEFT stores them in any order.
        self._row_orders = {
            f"{_PREFIX}{name.removesuffix('.weight')}{_TRAINABLE_TOKENS_SUFFIX}": torch.tensor(
                ids
            ).argsort()
            for name, ids in (
                (self.model.embedding_name, embedding),
                (self.model.lm_head_name, head),
            )
        }
        self.pretrained = base.with_tokenizer_of(self.files) if has_tokenizer else base
        if has_tokenizer:
            self._check_vocabulary(base)

    @contextlib.contextmanager
    def open_weights(self) -> Iterator[core.StateDict]:
        """Yields the adapter's weights. Layers that it does not target get all-zero matrices."""
        with self.files.prefixing_errors():
            if not (path := self.files.find(f"{STEM}.safetensors")):
                raise InputError(f"there is no {STEM}.safetensors. Pickled weights are not read.")
            stored = open_tensors([path])
            stored = core.rename_tensors(stored, self._match_names(set(stored.shapes)))
            stored = self._unify_factors(expert_adapters.from_peft(stored, self._stacked))
            given = stored.shapes
            computed = {
                name: given.get(name, shape)
                for name, shape in self._shapes.items()
                if name not in given or name in self._row_orders
            }

            def read(name: str) -> torch.Tensor:
                if name not in given:
                    return torch.zeros(self._shapes[name])
                return stored.read(name)[self._row_orders[name]]

            yield core.overlay(stored, core.StateDict(computed, read))

    def _unify_factors(self, stored: core.StateDict) -> core.StateDict:
        """Gives the factors the engine's rank and scale."""
        given = {name: shape for name, shape in stored.shapes.items() if name in self._scales}
        for name, shape in given.items():
            if shape != self._own_shapes[name]:
                raise InputError(
                    f"{name} has shape {shape}, but the model, `r` and `rank_pattern` imply "
                    f"{self._own_shapes[name]}. Use the adapter with its own base model."
                )

        def read(name: str) -> torch.Tensor:
            factor, axis = stored.read(name), _rank_axis(name)
            padded = torch.zeros(self._shapes[name])
            padded.narrow(axis, 0, factor.shape[axis]).copy_(factor)
            return padded if ".lora_A." in name else padded * self._scales[name]

        shapes = {name: self._shapes[name] for name in given}
        return core.overlay(stored, core.StateDict(shapes, read))

    def _match_names(self, given: set[str]) -> dict[str, str]:
        """Maps the engine's name of each of the file's tensors to its `given` name there. The
        factors of experts keep PEFT's names, apart from the prefix."""
        plain = [
            own for own, shape in self._shapes.items() if not expert_adapters.is_stacked(shape)
        ]
        names = {}
        for own in (*plain, *expert_adapters.find_engine_names(self._stacked)):
            candidates = self.model.list_stored_names(own)
            names[own] = next((name for name in candidates if name in given), candidates[0])
        if unknown := given - set(names.values()):
            raise InputError(
                f"it has {min(unknown)}, which is no adapter of this model's linear layers. Serve "
                "it with its own base model, or merge it."
            )
        targeted = {
            name
            for own, name in names.items()
            if own not in self._shapes
            or own.endswith(_TRAINABLE_TOKENS_SUFFIX)
            or self._config.targets(_module_of(name))
        }
        if mismatched := given ^ targeted:
            name = min(mismatched)
            fault = f"has {name}, which is not" if name in given else f"lacks {name}, which is"
            raise InputError(
                f"it {fault} among those that `target_modules` and the other keys of "
                f"{ADAPTER_CONFIG} choose. Use the config and weights that were saved together."
            )
        return {own: name for own, name in names.items() if name in given}

    def _check_vocabulary(self, base: Pretrained) -> None:
        """Rejects an adapter that has a token which the base model lacks or gives another id.

        All models of a server share one set of token ids that may be sampled, and one vocabulary.
        """
        base_vocabulary = base.load_tokenizer().get_vocab()
        adapter_vocabulary = self.pretrained.load_tokenizer().get_vocab()
        # An added pad token whose id is beyond the embedding is never used, so it may differ.
        changed = [
            token
            for token, number in adapter_vocabulary.items()
            if base_vocabulary.get(token) != number and number < self.model.vocabulary
        ]
        if changed:
            with self.files.prefixing_errors():
                raise InputError(
                    f"its tokenizer has {min(changed)}, which the model's lacks or numbers "
                    f"otherwise. {_MERGE}"
                )
