"""Checks the keys of a model's or an adapter's config that could change its results.

A key that transformers or PEFT would act on is honoured, known to be harmless, or refused by name.
Refusal is the default, so a key that a newer release of either adds cannot pass in silence.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from rollmesh._engine import core
from rollmesh.errors import InputError

_LONGEST_VALUE = 80


class ConfigKeys(NamedTuple):
    honoured: frozenset[str]  # implemented; the code that reads one refuses unsupported values
    harmless: frozenset[str]  # no value changes the result of a forward pass
    refused: frozenset[str]  # not implemented, so setting one is an error


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EVERY_MODEL = ConfigKeys(
    honoured=_names(
        "model_type architectures vocab_size tie_word_embeddings is_causal id2label num_labels "
        "eos_token_id transformers_weights quantization_config auto_map"
    ),
    harmless=_names(
        # These choose the form of the outputs or an implementation, or are only metadata.
        "transformers_version name_or_path dtype torch_dtype return_dict output_hidden_states "
        "output_attentions use_cache chunk_size_feed_forward label2id problem_type "
        "bos_token_id pad_token_id sep_token_id pretraining_tp reorder_and_upcast_attn "
        "base_model_tp_plan base_model_pp_plan distributed_config fusion_config "
        # Dropout is never applied, and initial values are overwritten.
        "attention_dropout attn_pdrop embd_pdrop resid_pdrop gradient_checkpointing "
        "initializer_range initializer_factor init_std "
        # Only a recipe asks for a balancing loss, and the router's noise is never applied.
        "output_router_logits router_aux_loss_coef router_jitter_noise "
        # These configure heads that Rollmesh does not have.
        "classifier_dropout hidden_dropout summary_type summary_use_proj summary_activation "
        "summary_proj_to_labels summary_first_dropout summary_last_dropout "
        # This configures a kind of layer that is already refused through `layer_types`.
        "number_of_conv_states"
    ),
    # transformers' masks, caches and loader read these keys, even if the model's config class does
    # not declare them. A family that implements one of them honours it instead.
    refused=_names(
        "per_layer_config kv_sharing_modes attention_chunk_size sliding_window layer_types "
        "is_encoder_decoder text_config text_encoder decoder generator configuration_files"
    ),
)

ADAPTER_KEYS = ConfigKeys(
    honoured=_names(
        "peft_type task_type r lora_alpha use_rslora init_lora_weights trainable_token_indices "
        "target_modules target_parameters exclude_modules layers_to_transform layers_pattern "
        "rank_pattern alpha_pattern modules_to_save ensure_weight_tying lora_dropout "
        "base_model_name_or_path revision"
    ),
    harmless=_names(
        "peft_version auto_mapping inference_mode runtime_config "
        # PEFT corrects `fan_in_fan_out` to suit the layer.
        "fan_in_fan_out "
        # Each matters only with a refused key, or a refused value of `init_lora_weights`.
        "megatron_core qalora_group_size loftq_config eva_config corda_config "
        "astra_config lora_ga_config"
    ),
    refused=_names(
        "bias lora_bias layer_replication use_dora "
        "use_qalora use_bdlora alora_invocation_tokens megatron_config "
        "velora_config monteclora_config arrow_config kasa_config"
    ),
)


def list_model_keys(model_type: str) -> ConfigKeys:
    honoured = _EVERY_MODEL.honoured | frozenset(core.list_config_keys(model_type))
    return ConfigKeys(honoured, _EVERY_MODEL.harmless, _EVERY_MODEL.refused - honoured)


def check_model_keys(stored: Mapping[str, Any]) -> None:
    """Raises if config.json sets a key that transformers acts on and Rollmesh does not implement.

    Keys that transformers ignores, such as other tools' notes, are accepted.
    """
    keys = list_model_keys(str(stored.get("model_type", "missing")))
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[stored["model_type"]])
    defaults = {field.name: field.default for field in fields}
    for key in sorted(stored.keys() - keys.honoured - keys.harmless):
        value = stored[key]
        if key == "layer_types" and isinstance(value, list):
            value = [kind for kind in value if kind != "full_attention"]
        if value != defaults[key] if key in defaults else key in keys.refused and _is_set(value):
            raise InputError(
                f"config.json: {_show(key, stored[key])}, which transformers acts on and Rollmesh "
                "does not compute. Use a model without it."
            )


def check_adapter_keys(stored: Mapping[str, Any]) -> None:
    """Raises if adapter_config.json sets a key that is neither honoured nor harmless.

    PEFT may not be installed, so an unknown key, other than Unsloth's, is assumed to matter.
    """
    for key in sorted(stored.keys() - ADAPTER_KEYS.honoured - ADAPTER_KEYS.harmless):
        if _is_set(stored[key]) and not key.startswith("unsloth"):
            stray = "" if key in ADAPTER_KEYS.refused else " If PEFT ignores the key, remove it."
            raise InputError(
                f"{_show(key, stored[key])}, which is not supported. Merge the adapter into its "
                f"model with PEFT, and use that.{stray}"
            )


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ("none", {}, [])


def _show(key: str, value: object) -> str:
    text = json.dumps(value)
    return f"`{key}` is {text if len(text) <= _LONGEST_VALUE else 'set'}"
