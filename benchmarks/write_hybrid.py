"""Writes a small Qwen3.5 with random weights into a folder, for the benchmarks' `--model`.

It has 8 layers of Qwen3.5-0.8B's widths, and SmolLM2's tokenizer.
"""

import sys

import torch
import transformers

import workload


def main(folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
