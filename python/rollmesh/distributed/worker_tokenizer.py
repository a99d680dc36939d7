"""Gives a worker's generator the text of tokens, and the tokens that a grammar allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line

_COMPILED_GRAMMARS = 64


def open_worker_tokenizer(text: str) -> core.WorkerTokenizer:
    """`text` is the content of a tokenizer.json."""
    import tokenizers

    decode = functools.partial(
        tokenizers.Tokenizer.from_str(text).decode, skip_special_tokens=False
    )
    open_tokenizer = functools.cache(functools.partial(open_grammar_tokenizer, text))

    @functools.lru_cache(_COMPILED_GRAMMARS)
    def compile_grammar(grammar: str, vocabulary: int, end_ids: tuple[int, ...]) -> Any:
        import llguidance

        return llguidance.LLMatcher(open_tokenizer(vocabulary, end_ids), grammar, log_level=0)

    return core.WorkerTokenizer(
        lambda tails: [decode(tail) for tail in tails],
        lambda vocabulary: _Matchers(compile_grammar, vocabulary).advance,
    )


def open_grammar_tokenizer(text: str, vocabulary: int, end_ids: Sequence[int]) -> Any:
    """Returns llguidance's tokenizer for the content of a tokenizer.json."""
    import llguidance

    try:
        return llguidance.LLTokenizer(text, n_vocab=vocabulary, eos_token=list(end_ids))
    except ValueError as error:
        raise InputError(
            f"llguidance cannot read this model's tokenizer ({first_line(error)}). Do without "
            "structured output."
        ) from None


class _Matchers:
    """The matchers of one generator. generate/tokenizer.h defines `advance`."""

    def __init__(
        self, compile_grammar: Callable[[str, int, tuple[int, ...]], Any], vocabulary: int
    ) -> None:
        self._compile, self._vocabulary = compile_grammar, vocabulary
        self._matchers: dict[int, Any] = {}

    def advance(
        self, released: Sequence[int], steps: Sequence[core.MatcherStep], bitmaps: torch.Tensor
    ) -> list[bool]:
        for number in released:
            del self._matchers[number]
        address, row_bytes = bitmaps.data_ptr(), bitmaps.stride(0) * bitmaps.element_size()
        failures = []
        for row, step in enumerate(steps):
            if grammar := step.grammar:
                compiled = self._compile(grammar, self._vocabulary, tuple(step.end_ids))
                self._matchers[step.matcher] = compiled.deep_copy()
            matcher = self._matchers[step.matcher]
            matcher.consume_tokens(step.tokens)
            matcher.unsafe_compute_mask_ptr(address + row * row_bytes, row_bytes)
            failures.append(matcher.is_error())
        return failures
