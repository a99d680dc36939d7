"""The steps that the benchmarks run: their model, prompts, lengths and reward."""

import argparse
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = (70, 90, 110, 130)
SAMPLES = 8
NEW_TOKENS = 64
NATURAL_TOKENS = 256

# Each of these is one token of the model's vocabulary when a space precedes it.
_WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "under", "stone", "bridge")


def prompts() -> list[str]:
    rng = random.Random(0)
    return ["".join(f" {word}" for word in rng.choices(_WORDS, k=n)) for n in PROMPT_TOKENS]


def reward(completions: list[Any], **_: object) -> list[float]:
    """Differs within every group, so that no sample can be skipped."""
    return [float(index % SAMPLES) for index in range(len(completions))]


@dataclass
class Step:
    prompts: list[Any]
    new_tokens: int
    may_end: bool = False


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--gsm8k", type=Path, help="its JSON Lines, for answers that end")
    return parser


def choose_step(gsm8k: Path | None) -> Step:
    if gsm8k is None:
        return Step(prompts(), NEW_TOKENS)
    with gsm8k.open() as lines:
        rows = map(json.loads, itertools.islice(lines, len(PROMPT_TOKENS)))
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    return Step(chats, NATURAL_TOKENS, may_end=True)
