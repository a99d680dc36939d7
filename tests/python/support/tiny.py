"""Tiny seeded models and tokenizers."""

import copy
import re

import tokenizers
import torch
import transformers

PAD, BOS, EOS = range(3)
SPECIAL = ["<pad>", "<s>", "</s>"]
ALPHABET = "abcdefghijklmnopqrstuvwxyz 0123456789:\n"
KNOWN_IDS = len(SPECIAL) + len(ALPHABET)
VOCABULARY = KNOWN_IDS + 5  # The vocabulary is padded, as those of real models are.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
FAMILIES = {
    "llama": ("llama", {**_SIZES, "tie_word_embeddings": True}),
    "llama3": ("llama", {**_SIZES, "rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": (
        "llama",
        {
            **_SIZES,
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu_pytorch_tanh",
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "mistral": ("mistral", {**_SIZES, "sliding_window": 5, "head_dim": 16}),
    "qwen2": ("qwen2", {**_SIZES, **_WINDOWS}),
    "qwen3": ("qwen3", {**_SIZES, "head_dim": 18, "tie_word_embeddings": True}),
    "gemma3": (
        "gemma3_text",
        {
            **_SIZES,
            "head_dim": 16,
            "query_pre_attn_scalar": 23,
            "sliding_window": 6,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            # The default is 0, and transformers drops the gradient of that id's input embedding.
            "pad_token_id": None,
        },
    ),
    "gpt2": (
        "gpt2",
        {
            "vocab_size": VOCABULARY,
            "hidden_size": 40,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "n_positions": 128,
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            **_SIZES,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "head_dim": 18,
            "moe_intermediate_size": 20,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
        },
    ),
}
_TOWER = {"hidden_size": 8, "intermediate_size": 12, "patch_size": 4}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_IDEFICS = {
    "text_config": {**_SIZES, "model_type": "llama"},
    "vision_config": _SIGLIP,
    "image_token_id": KNOWN_IDS,
    "pad_token_id": None,
}
# The settings of models that have a vision tower, by their `model_type`.
MULTIMODAL = {
    "gemma3": {
        # The multimodal class of transformers ignores this cap.
        "text_config": FAMILIES["gemma3"][1] | {"final_logit_softcapping": 4.0},
        "vision_config": {**_SIGLIP, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": KNOWN_IDS,
    },
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen3_vl": {
        "text_config": {
            **_SIZES,
            "head_dim": 16,
            "rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 2, 2]},
        },
        "vision_config": {
            **_TOWER,
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 40,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        "image_token_id": KNOWN_IDS,
        "tie_word_embeddings": True,
    },
}
_HYBRID = {
    **_SIZES,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    # Such small heads can have outputs near 0, whose norm magnifies rounding. With the usual
    # epsilon, transformers' own gradient is 2e-4 away from that in float64.
    "rms_norm_eps": 1e-3,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
_QWEN3_5 = _HYBRID | {
    "rope_parameters": {
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 1],
    }
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
# Families with gated delta nets, which test_hybrids.py runs.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        _HYBRID
        | _SHARED_EXPERT
        | {
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
            "attention_bias": True,
            "linear_conv_kernel_dim": 3,
        },
    ),
}
_QWEN3_5_VISION = {
    "vision_config": {
        **_TOWER,
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": 40,
        "num_position_embeddings": 16,
    },
    "image_token_id": KNOWN_IDS,
}
MULTIMODAL |= {
    name: {"text_config": HYBRIDS[name][1], **_QWEN3_5_VISION}
    for name in ("qwen3_5", "qwen3_5_moe")
}
MULTIMODAL["qwen3_5"]["tie_word_embeddings"] = True
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}
# transformers drops the gradient of the pad token's input embedding.
_UNPADDED = {**_SIZES, "pad_token_id": None}
_GROUPED_EXPERTS = {
    **_SIZES,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_routed_experts": 9,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_GEMMA4 = {
    **_UNPADDED,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 6,
    "final_logit_softcapping": 9.0,
}
# Families that differ from those above in small ways. Only test_variants.py runs each of them.
VARIANTS = {
    "phi3": (
        "phi3",
        {
            **_UNPADDED,
            "hidden_size": 64,
            "sliding_window": 9,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.75,
                "short_factor": [1, 1.1, 1.2, 1.4, 1.7, 2],
                "long_factor": [1.5, 2, 3, 5, 8, 13],
            },
        },
    ),
    "smollm3": (
        "smollm3",
        {**_UNPADDED, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    ),
    "olmo2": ("olmo2", {**_UNPADDED, "attention_bias": True}),
    "olmo3": (
        "olmo3",
        {
            **_UNPADDED,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": _YARN,
        },
    ),
    "granite": (
        "granite",
        {
            **_SIZES,
            "embedding_multiplier": 3.3,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.7,
        },
    ),
    "mixtral": ("mixtral", {**_SIZES, "num_local_experts": 5, "sliding_window": 7}),
    "granitemoe": (
        "granitemoe",
        {
            **_SIZES,
            "num_local_experts": 4,
            "embedding_multiplier": 3.3,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.7,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_GROUPED_EXPERTS,
            "num_key_value_heads": 4,
            "q_lora_rank": 14,
            "kv_lora_rank": 18,
            "qk_nope_head_dim": 10,
            "qk_rope_head_dim": 8,
            "v_head_dim": 6,
            "attention_bias": True,
            "rms_norm_eps": 1e-2,
            "rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.3},
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {**_GROUPED_EXPERTS, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_SIZES,
            "head_dim": 16,
            "sliding_window": 6,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.2,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    # This is shaped like Gemma 4 E2B, and the next one like 26B-A4B.
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 6,
            "layer_types": [
                f"{kind}_attention"
                for kind in ("sliding", "sliding", "full", "sliding", "full", "full")
            ],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 7,
            "vocab_size_per_layer_input": VOCABULARY + 2,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma3-capped": ("gemma3_text", FAMILIES["gemma3"][1] | {"final_logit_softcapping": 4.0}),
}
MULTIMODAL["gemma4"] = {
    "text_config": VARIANTS["gemma4"][1] | {"pad_token_id": PAD},
    "vision_config": {
        **_TOWER,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "position_embedding_size": 8,
    },
    "image_token_id": KNOWN_IDS,
}


def make_model(family, **sizes):
    model_type, settings = (FAMILIES | VARIANTS | HYBRIDS)[family]
    settings = copy.deepcopy(settings | sizes)
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=BOS, eos_token_id=EOS, **settings
    )
    return randomize(transformers.AutoModelForCausalLM.from_config(config).eval())


def make_multimodal(model_type, **changes):
    settings = copy.deepcopy(MULTIMODAL[model_type]) | changes
    settings["text_config"] |= {"bos_token_id": BOS, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomize(transformers.AutoModelForImageTextToText.from_config(config).eval())


def randomize(model):
    # The default initial values, with norms of 1 and biases of 0, would hide mistakes.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
        # Gemma 4 does not scale its attention scores, and a layer adds up to three normed branches.
        # With gains of 1, the model would magnify every rounding error.
        if "gemma4" in model.config.model_type and ("q_norm" in name or ".post_" in name):
            parameter.data *= 0.2
        if name.endswith("A_log"):  # Some heads of a delta net then remember a whole prompt.
            parameter.data += torch.linspace(1, -4, len(parameter))
    for module in model.modules():
        # These norms add 1 to their weights. With gains near 2, the model would magnify rounding.
        if re.fullmatch("Qwen3(_5.*|Next)RMSNorm", type(module).__name__):
            module.weight.data -= 1
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.15)
    return model


def make_classifier(model, zero=False):
    """Returns a classifier with the body of `model` and a scalar head, random unless `zero`."""
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    classifier.base_model.load_state_dict(model.base_model.state_dict())
    head = torch.randn(1, config.hidden_size, generator=torch.Generator().manual_seed(1))
    classifier.score.weight.data = head * (not zero)
    return classifier


def make_tokenizer(*, bos=True, pad="<pad>", template=TEMPLATE, alphabet=ALPHABET):
    """Returns a byte-level tokenizer, which every family can load, with a token per character."""
    characters = alphabet.replace(" ", "Ġ").replace("\n", "Ċ")
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>" if bos else None,
        eos_token="</s>",
        unk_token=None,
        pad_token=pad,
        chat_template=template,
    )


def encode(text):
    return [len(SPECIAL) + ALPHABET.index(character) for character in text]
