"""The step that every benchmark runs: its model, prompts, lengths and reward."""

import random

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = (70, 90, 110, 130)
SAMPLES = 8
NEW_TOKENS = 64

# Each of these is one token of the model's vocabulary when a space precedes it.
_WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "under", "stone", "bridge")


def prompts() -> list[str]:
    rng = random.Random(0)
    return ["".join(f" {word}" for word in rng.choices(_WORDS, k=n)) for n in PROMPT_TOKENS]


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Differs within every group, so that no sample can be skipped."""
    if any(len(ids) != NEW_TOKENS for ids in completion_ids):
        raise ValueError(f"the benchmark needs exactly {NEW_TOKENS} new tokens per sample")
    return [float(index % SAMPLES) for index in range(len(completion_ids))]
