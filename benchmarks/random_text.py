"""Makes a tokenizer and prompts for benchmark models with random weights."""

import random
from collections.abc import Iterable
from pathlib import Path

import tokenizers
import transformers

# Prompts use only this many ids, since each must be an added token for its text to map back to it.
_PROMPT_IDS = 200


def to_text(tokens: Iterable[int]) -> str:
    """Returns the text that this module's tokenizer encodes as exactly these tokens."""
    return "".join(f"<{token}>" for token in tokens)


def sample_prompts(lengths: Iterable[int]) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(1, _PROMPT_IDS), k=length) for length in lengths]


def save_tokenizer(folder: Path, vocabulary: int, **special_tokens: str) -> None:
    words = {to_text([token]): token for token in range(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    backend.add_tokens(list(words)[:_PROMPT_IDS])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<0>",
        pad_token="<0>",
        unk_token="<0>",
        **special_tokens,
    ).save_pretrained(folder)
