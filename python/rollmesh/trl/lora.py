"""Translates PEFT's `LoraConfig` into a recipe's `lora` section."""

from collections.abc import Iterable
from typing import Any

from rollmesh._engine import core
from rollmesh.config.fields import Tree
from rollmesh.errors import InputError
from rollmesh.models.adapter_config import AdapterConfig
from rollmesh.models.lora_layout import name_tables
from rollmesh.models.pretrained import Pretrained
from rollmesh.trl.arguments import list_changed

_KNOWN_FIELDS = frozenset({
    "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "target_parameters",
    "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
    "ensure_weight_tying", "task_type", "fan_in_fan_out", "inference_mode", "peft_version",
    "base_model_name_or_path", "revision", "auto_mapping",
})  # fmt: skip
# An adapter that exists already has been initialised, and has any rows of its own.
_KNOWN_IF_CONTINUED = _KNOWN_FIELDS | {"init_lora_weights", "trainable_token_indices"}


def check_lora(config: Any, *, is_continued: bool) -> None:
    import peft

    if type(config) is not peft.LoraConfig:
        raise InputError(f"`peft_config` is a {type(config).__name__}. Give a LoraConfig.")
    known = _KNOWN_IF_CONTINUED if is_continued else _KNOWN_FIELDS
    if unknown := sorted(list_changed(config, peft.LoraConfig()).keys() - known):
        raise InputError(f"`peft_config` sets `{unknown[0]}`, which is not supported. Remove it.")


def translate_lora(config: Any, base: Pretrained, *, has_lm_head: bool) -> Tree:
    """Returns the section for new adapters on `base`."""
    model = base.model
    modules = {model.transformers_name(name): can for name, can in core.list_modules(model).items()}
    tables = [model.transformers_name(name) for name in name_tables(model)]
    modules.pop(tables[1], None)
    if has_lm_head:
        modules[tables[1]] = False
    # PEFT ignores a name that matches nothing.
    whole = [name for name in config.modules_to_save or () if _is_among(name, modules)]
    ties = config.ensure_weight_tying and model.is_tied and has_lm_head
    if ties and any(_is_among(name, tables) for name in whole):
        whole += tables
    return {
        "rank": config.r,
        "alpha": config.lora_alpha,
        "rslora": config.use_rslora,
        "targets": _list_targets(config, base, modules),
        "also_train": whole,
        "untie": not ties,
    }


def _is_among(name: str, modules: Iterable[str]) -> bool:
    return any(module.endswith(name) or f".{name}." in module for module in modules)


def _list_targets(config: Any, base: Pretrained, modules: dict[str, bool]) -> list[str]:
    """`modules` has each module of the base, with whether Rollmesh can adapt it."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    stored = {
        key: list(each) if isinstance(each, set) else each for key, each in config.to_dict().items()
    }
    if not (config.target_modules or config.target_parameters):
        stored["target_modules"] = DEFAULTS.get(base.config.model_type) or DEFAULTS.get(
            base.text_config.model_type
        )
    matcher = AdapterConfig.model_validate(
        stored | {"peft_type": "LORA", "task_type": None, "stored": stored}
    )
    takes_all = config.target_modules == "all-linear"
    targets = [
        name
        for name, can_adapt in modules.items()
        if (matcher.targets(name) or matcher.targets_experts(name)) and (can_adapt or not takes_all)
    ]
    if not targets:
        raise InputError("`peft_config` adapts no module of the model. Set its `target_modules`.")
    if others := [name for name in targets if not modules[name]]:
        raise InputError(
            f"`peft_config` adapts {others[0]}, which is not supported. Name it in "
            "`modules_to_save`, or remove it from `target_modules`."
        )
    return targets
