"""Writes the benchmark's model as float32 GGUF, for llama.cpp's batched benchmark.

That benchmark feeds token ids and samples nothing, so the file has no tokenizer.
"""

import sys

import gguf
import torch
import transformers

import workload


def interleave_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp's rope turns neighbouring values, where transformers' turns a head's halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def main(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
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
