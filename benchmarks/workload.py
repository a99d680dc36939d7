"""Defines the training step that the benchmarks run: its model, prompts, lengths and reward."""

import argparse
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK, LORA_ALPHA = 16, 32
PROMPT_TOKENS = (70, 90, 110, 130)
SAMPLES = 8
NEW_TOKENS = 64
NATURAL_TOKENS = 256  # the limit for completions that may end at EOS

# Every benchmark runs TRL at its fastest on a CPU, and with no output that takes time.
TRL_SETTINGS = {
    "use_cpu": True,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
# TRL's settings for each precision. `mixed` is its default: float32 weights under autocast. torch
# multiplies float32 with MKL, which is slow on AMD's processors, and bfloat16 with oneDNN.
TRL_PRECISIONS = {
    "float32": {"model_init_kwargs": {"dtype": "float32"}, "bf16": False},
    "mixed": {"model_init_kwargs": {"dtype": "float32"}, "bf16": True},
    # At these sequence lengths on a CPU, eager attention is faster than SDPA in bfloat16.
    "bfloat16": {
        "model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "eager"},
        "bf16": False,
    },
}

# Each of these is one token of SmolLM2's and Granite's vocabularies when a space precedes it.
_WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "under", "stone", "bridge")


def make_prompt(tokens: int, rng: random.Random) -> str:
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=tokens))


def prompts() -> list[str]:
    rng = random.Random(0)
    return [make_prompt(tokens, rng) for tokens in PROMPT_TOKENS]


def reward(completions: list[Any], **_: object) -> list[float]:
    """Returns rewards that differ within every group, so no sample's advantage is zero."""
    return [float(index % SAMPLES) for index in range(len(completions))]


@dataclass
class Step:
    prompts: list[Any]
    new_tokens: int
    may_end: bool = False  # whether completions stop at EOS, or always run to `new_tokens`
    model: str = MODEL


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")


def make_parser(description: str | None, steps: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, required=steps is None)
    parser.add_argument("--gsm8k", type=Path, help="its JSON Lines, for answers that end")
    add_model_argument(parser)
    parser.add_argument(
        "--lora",
        choices=("attention", "experts"),
        help="for a mixture of experts: adapt its attention alone, or its experts too",
    )
    return parser


def list_flags(args: argparse.Namespace) -> list[str]:
    """Returns the flags that give another script's `make_parser` the same step."""
    names = ("gsm8k", "model", "lora")
    return [f"--{name}={value}" for name in names if (value := vars(args)[name])]


def choose_step(gsm8k: Path | None, model: str = MODEL) -> Step:
    if gsm8k is None:
        return Step(prompts(), NEW_TOKENS, model=model)
    with gsm8k.open() as lines:
        rows = map(json.loads, itertools.islice(lines, len(PROMPT_TOKENS)))
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    return Step(chats, NATURAL_TOKENS, may_end=True, model=model)
