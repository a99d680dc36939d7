"""A sample's tokens, as the text that a client may see."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from rollmesh.data.tokenizer import Tokenizer

# Of a prompt. Some tokenizers drop a text's leading space, which a continuation must keep.
_CONTEXT_TOKENS = 8
# In a row that each end inside a character. Beyond that, the bytes are taken to be no text.
_PARTIAL_TOKENS = 64


class Token(NamedTuple):
    id: int
    log_prob: float
    alternatives: Sequence[tuple[int, float]]
    offset: int  # of its text in the choice's


@dataclasses.dataclass
class ChoiceDelta:
    text: str = ""
    tokens: list[Token] = dataclasses.field(default_factory=list)
    finish: str | None = None


class IncrementalDetokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], before: Sequence[int]) -> None:
        """`before` is the prompt, if the text continues it."""
        self._tokenizer, self._stops = tokenizer, stops
        self._window = list(before[-_CONTEXT_TOKENS:])
        while self._window and tokenizer.decode(self._window).startswith("\ufffd"):
            del self._window[0]  # it is the middle of a character
        self._read = len(self._window)  # how many of those tokens have become text
        self._held = ""  # what may be the start of a stop string
        self._length = 0
        self._delta = ChoiceDelta()
        self.finish: str | None = None
        self.is_cut = False  # it ended here, while the engine went on

    def add(
        self,
        token: int,
        log_prob: float,
        finish: str | None,
        alternatives: Sequence[tuple[int, float]],
    ) -> None:
        if self.finish:
            return
        # The garbage collector stops following tuples of numbers, and an answer may have millions.
        pairs = tuple((each, value) for each, value in alternatives)
        self._delta.tokens.append(Token(token, log_prob, pairs, self._length))
        is_end = finish == "stop" and token in self._tokenizer.end_ids
        if not is_end and token not in self._tokenizer.special_tokens:
            self._window.append(token)
        new = self._decode(is_last=finish is not None)
        self._length += len(new)
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            text, self.is_cut, finish = text[: min(found)], finish is None, "stop"
        kept = len(text) if finish else self._find_partial_stop(text)
        self._delta.text += text[:kept]
        self._held = text[kept:]
        self.finish = self._delta.finish = finish

    def take(self) -> ChoiceDelta:
        """What is new since the last time."""
        delta, self._delta = self._delta, ChoiceDelta()
        return delta

    def _decode(self, *, is_last: bool) -> str:
        known = self._tokenizer.decode(self._window[: self._read])
        text = self._tokenizer.decode(self._window)
        is_partial = text.endswith("\ufffd") and len(self._window) - self._read < _PARTIAL_TOKENS
        if (is_partial and not is_last) or text == known:
            return ""
        del self._window[: self._read]
        self._read = len(self._window)
        return text[len(known) :]

    def _find_partial_stop(self, text: str) -> int:
        """Where the text begins to look like the start of a stop string."""
        ends = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        return next(ends, len(text))
