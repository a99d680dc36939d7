"""Writes the benchmark's model as float32 GGUF, for llama.cpp."""

import json
import sys

import gguf
import torch
import transformers

import workload


def interleave_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Reorders rows for llama.cpp's RoPE, which pairs adjacent values and not a head's halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    ids = range(len(tokenizer))
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def main(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    add_tokenizer(writer)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, len(weight) // config.head_dim)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
