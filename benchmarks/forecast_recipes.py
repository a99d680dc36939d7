"""Defines the varied recipes of check_forecast.py, and writes their models and rows."""

import json
import random
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

HERE = Path(__file__).resolve().parent
TASKS = HERE / "forecast_tasks.py"
# A random model writes one of these after about 32 tokens, so the lengths vary as real ones do.
STOPS = list("!#$%&*+;")
ONLINE = {
    "data": {"train": "prompts.jsonl"},
    "reward": f"{TASKS}:varied",
    "batch": {"rows": 8, "samples": 8},
    "sampling": {"max_new_tokens": 96, "stop": STOPS},
    "steps": 16,
}
OFFLINE = {"batch": {"rows": 8}, "steps": 30}
LORA = {"lora": {"rank": 8}}
# A random model calls a tool only if this format makes it.
CALL = r'<tool_call>\n\{"name": "look", "arguments": \{"word": "[a-d]{2,9}"\}\}\n</tool_call>'
RECIPES: dict[str, dict[str, Any]] = {
    "grpo": ONLINE,
    "ppo": ONLINE | {"algorithm": "ppo", "loss": {"kl": 0.01}, "steps": 10},
    "dpo": OFFLINE | {"algorithm": "dpo", "data": {"train": "pairs.jsonl"}, "steps": 20},
    "sft": OFFLINE | {"algorithm": "sft", "data": {"train": "texts.jsonl", "eval": "few.jsonl"}},
    "lora": ONLINE | LORA,
    "int8": ONLINE | LORA | {"quantization": "int8"},
    "slow-reward": ONLINE | {"reward": f"{TASKS}:slow", "steps": 12},
    "tools": ONLINE
    | {
        "tools": f"{TASKS}:look",
        "batch": {"rows": 2, "samples": 4},
        "sampling": {"max_new_tokens": 256, "max_turns": 2, "regex": CALL},
        "steps": 8,
    },
    "agent": ONLINE
    | {
        "agent": {"function": f"{TASKS}:agent", "max_context": 512},
        "reward": None,
        "batch": {"rows": 2, "samples": 4},
        "steps": 12,
    },
    "resampling": ONLINE
    | {"reward": f"{TASKS}:rare", "batch": {"rows": 8, "samples": 8, "resample": 2}, "steps": 12},
    "evaluation": ONLINE
    | {
        "data": {"train": "prompts.jsonl", "eval": "held_out.jsonl"},
        "eval": {"every": 4, "at_ends": False},
        "steps": 12,
    },
    "checkpoints": ONLINE | {"checkpoint": {"every": 4}},
    "two-workers": ONLINE | {"workers": 2},
    "stale": ONLINE
    | {
        "max_staleness": 1,
        "steps": 12,
        "placement": {"train": {"workers": [0]}, "generate": {"workers": [1]}},
    },
    "one-prompt": ONLINE | {"batch": {"rows": 1, "samples": 48}, "steps": 12},
    "vocabulary": ONLINE
    | {
        "model": "wordy",
        "batch": {"rows": 2, "samples": 4},
        "sampling": {"max_new_tokens": 48},
        "steps": 12,
    },
    "distill": ONLINE | {"algorithm": "distill", "teacher": "teacher", "reward": None, "steps": 12},
}
# The number of tokens that each model has besides the bytes and the special ones.
MODELS = {"model": 0, "teacher": 0, "wordy": 32768}


def write_model(folder: Path, words: int, seed: int) -> None:
    """Writes a random Llama whose layers have 4.7 million weights. Its tokenizer encodes text as
    bytes, and has so many `words` besides."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokens = [*sorted(byte_level.alphabet()), *(f"w{number}" for number in range(words))]
    vocabulary = {each: index for index, each in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", bos_token="<|im_start|>"
    )
    tokenizer.chat_template = (HERE.parent / "examples/agent/template.jinja").read_text()
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_rows(folder: Path) -> None:
    rng = random.Random(0)
    files = {
        "prompts": (512, ["prompt"]),
        "held_out": (12, ["prompt"]),
        "texts": (512, ["prompt", "completion"]),
        "few": (48, ["prompt", "completion"]),
        "pairs": (512, ["prompt", "chosen", "rejected"]),
    }
    for name, (count, columns) in files.items():
        rows = (
            {key: "".join(rng.choices("abcdefgh ", k=rng.randrange(16, 112))) for key in columns}
            for _ in range(count)
        )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_inputs(folder: Path) -> None:
    for seed, (name, words) in enumerate(MODELS.items()):
        write_model(folder / name, words, seed)
    write_rows(folder)


def write_recipe(folder: Path, name: str, scale: int = 1) -> Path:
    # With one seed for all, the first steps of every recipe would have the same luck.
    seed = list(RECIPES).index(name)
    common: dict[str, Any] = {"model": "model", "device": "cpu", "dtype": "float32", "seed": seed}
    settings = {key: value for key, value in (common | RECIPES[name]).items() if value is not None}
    settings["batch"] = settings["batch"] | {"rows": scale * settings["batch"]["rows"]}
    (folder / f"{name}.yaml").write_text(json.dumps(settings))
    return folder / f"{name}.yaml"
