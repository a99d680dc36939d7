"""Reads and writes LoRA adapters in PEFT's format."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.config.training import LoraConfig
from rollmesh.errors import InputError
from rollmesh.models import expert_adapters
from rollmesh.models.adapter_config import ADAPTER_CONFIG, MERGE_REMEDY, AdapterConfig
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import Pretrained
from rollmesh.models.tensor_files import open_tensors, save_tensors

STEM = "adapter_model"
_PREFIX = "base_model.model."
_TRAINABLE_TOKENS_SUFFIX = ".token_adapter.trainable_tokens_delta"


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
    config = AdapterConfig.read(ModelFiles(str(folder), "adapter", ADAPTER_CONFIG))
    return config.list_tokens(model)[0]


def _rank_axis(factor: str) -> int:
    return -2 if ".lora_A." in factor else -1


def _add_lora(base: core.ModelSpec, config: AdapterConfig) -> tuple[core.ModelSpec, dict[str, str]]:
    """Returns the model with the engine's one rank and scale. If the config has patterns for ranks
    or scales, also returns the module of each factor, by the factor's name."""
    has_experts = bool(config.target_parameters)
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    adapted = core.with_lora(base, config.r, alpha, has_experts)
    modules = {
        name: _module_of(adapted.transformers_name(name))
        for name in core.list_stored_shapes(adapted)
        if ".lora_" in name and (config.rank_pattern or config.alpha_pattern)
    }
    if modules:
        rank = max(map(config.rank_of, modules.values()))
        adapted = core.with_lora(base, rank, rank, has_experts)
    return adapted, modules


def _find_row_orders(
    model: core.ModelSpec, embedding: list[int], head: list[int]
) -> dict[str, torch.Tensor]:
    """Returns the permutation that sorts each tensor of trainable token rows by id, as the engine
    needs. PEFT stores the rows in any order."""
    orders = {}
    for weight, ids in ((model.embedding_name, embedding), (model.lm_head_name, head)):
        name = f"{_PREFIX}{weight.removesuffix('.weight')}{_TRAINABLE_TOKENS_SUFFIX}"
        orders[name] = torch.tensor(ids).argsort()
    return orders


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
            self._config = config = AdapterConfig.read(self.files)
            config.check_servable()
            embedding, head = config.list_tokens(base.model)
            adapted, modules = _add_lora(base.model, config)
            self.model = core.with_trainable_tokens(adapted, sorted(embedding), sorted(head))
            self._scales = {name: config.scale_of(module) for name, module in modules.items()}
            self._shapes = core.list_stored_shapes(self.model)
            self._own_shapes = self._list_own_shapes(modules)
            self._stacked = self._list_expert_factors()
            has_tokenizer = self.files.find("tokenizer_config.json")
        self._row_orders = _find_row_orders(self.model, embedding, head)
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

    def _list_own_shapes(self, modules: Mapping[str, str]) -> dict[str, list[int]]:
        """Returns the engine's shapes, with each factor in `modules` at its module's own rank."""
        shapes = {name: list(shape) for name, shape in self._shapes.items()}
        for name, module in modules.items():
            shapes[name][_rank_axis(name)] = self._config.rank_of(module)
        return shapes

    def _list_expert_factors(self) -> dict[str, list[int]]:
        """Returns the own shapes of the experts' stacked factors that the adapter targets."""
        return {
            name: shape
            for name, shape in self._own_shapes.items()
            if expert_adapters.is_stacked(shape)
            and self._config.targets_experts(_module_of(self.model.transformers_name(name)))
        }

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
                    f"otherwise. {MERGE_REMEDY}"
                )
