"""Writes a Llama or a Granite mixture of experts as float32 GGUF, for llama.cpp."""

import json
import sys
from collections.abc import Iterator

import gguf
import torch
import transformers

# llama.cpp's tensors for each of a layer's weights, which they divide between them.
EXPERT_TENSORS = {
    "router.weight": ["ffn_gate_inp"],
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
}


def interleave_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Reorders rows for llama.cpp's RoPE, which pairs adjacent values and not a head's halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def add_tokenizer(writer: gguf.GGUFWriter, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    ids = range(len(tokenizer))
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # Granite splits text alike
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def add_granite_settings(writer: gguf.GGUFWriter, config: transformers.PretrainedConfig) -> None:
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def list_tensors(model: transformers.PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the weights under llama.cpp's names."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    head_size = config.hidden_size // config.num_attention_heads
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, len(weight) // head_size)
        if ".block_sparse_moe." in name:
            _, _, layer, _, own = name.split(".", 4)
            parts = [f"blk.{layer}.{part}.weight" for part in EXPERT_TENSORS[own]]
            yield from zip(parts, weight.chunk(len(parts), -2), strict=True)
        else:
            yield names.get_name(name, try_suffixes=(".weight",)), weight


def main(name: str, path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    add_tokenizer(writer, name)
    if config.model_type == "granitemoe":
        add_granite_settings(writer, config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    for tensor_name, weight in list_tensors(model):
        writer.add_tensor(tensor_name, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
