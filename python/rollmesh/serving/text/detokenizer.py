"""Turns the tokens of one choice into text as they arrive, and applies stop strings."""

import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from rollmesh.data.chat.turn_parser import TurnDelta
from rollmesh.data.tokenizer import Tokenizer

# This many of the prompt's last tokens are decoded along with the completion. Some tokenizers drop
# the leading space of a text, and a completion must keep that space.
_CONTEXT_TOKENS = 8
# After this many tokens in a row that end inside a UTF-8 character, the bytes are taken to be
# invalid and are no longer held back.
_PARTIAL_TOKENS = 64


class Token(NamedTuple):
    id: int
    log_prob: float
    top_logprobs: Sequence[tuple[int, float]]
    offset: int  # where this token's text starts in the choice's text

    @classmethod
    def make(
        cls, token: int, log_prob: float, top_logprobs: Sequence[tuple[int, float]], offset: int
    ) -> "Token":
        # The garbage collector stops tracking tuples of numbers, but not lists, and a response may
        # hold millions of these pairs.
        return cls(token, log_prob, tuple((each, value) for each, value in top_logprobs), offset)


@dataclasses.dataclass
class ChoiceDelta:
    """The text and tokens that a choice has gained. `finish` is its finish reason, if it ended."""

    text: str = ""
    tokens: list[Token] = dataclasses.field(default_factory=list)
    finish: str | None = None
    parts: list[TurnDelta] = dataclasses.field(default_factory=list)  # `text` once it is parsed


class IncrementalDetokenizer:
    """Decodes one choice. It holds back incomplete characters and partial stop strings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        prompt: Sequence[int],
        markers: Container[int] = (),
    ) -> None:
        """`prompt` is empty for a new turn, whose text does not continue the prompt's text. Of
        the special tokens, only `markers` become text."""
        self._tokenizer, self._stops, self._markers = tokenizer, stops, markers
        self._window = list(filter(self._is_text, prompt[-_CONTEXT_TOKENS:]))
        while self._window and tokenizer.decode(self._window).startswith("\ufffd"):
            del self._window[0]  # this token starts in the middle of a character
        self._read_offset = len(self._window)  # the window's tokens already turned into text
        self._held = ""  # text that may be the start of a stop string
        self._length = 0
        self._delta = ChoiceDelta()
        self.finish: str | None = None
        self.stopped_early = False  # a stop string matched here, and the engine has not stopped
        self.matched_stop: str | None = None

    def add(
        self,
        token: int,
        log_prob: float,
        finish: str | None,
        top_logprobs: Sequence[tuple[int, float]],
    ) -> None:
        if self.finish:
            return
        self._delta.tokens.append(Token.make(token, log_prob, top_logprobs, self._length))
        is_end = finish == "stop" and token in self._tokenizer.end_ids
        if not is_end and self._is_text(token):
            self._window.append(token)
        new = self._decode(is_last=finish is not None)
        self._length += len(new)
        text = self._held + new
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.matched_stop = min(found)
            text, self.stopped_early, finish = text[:at], finish is None, "stop"
        kept = len(text) if finish else self._find_partial_stop(text)
        self._delta.text += text[:kept]
        self._held = text[kept:]
        self.end(finish)

    def end(self, finish: str | None) -> None:
        self.finish = self._delta.finish = finish

    def take(self) -> ChoiceDelta:
        """Returns the text and tokens added since the previous call."""
        delta, self._delta = self._delta, ChoiceDelta()
        return delta

    def _is_text(self, token: int) -> bool:
        return token not in self._tokenizer.special_tokens or token in self._markers

    def _decode(self, *, is_last: bool) -> str:
        prefix = self._tokenizer.decode(self._window[: self._read_offset], with_special=True)
        text = self._tokenizer.decode(self._window, with_special=True)
        is_partial = (
            text.endswith("\ufffd") and len(self._window) - self._read_offset < _PARTIAL_TOKENS
        )
        if (is_partial and not is_last) or text == prefix:
            return ""
        del self._window[: self._read_offset]
        self._read_offset = len(self._window)
        return text[len(prefix) :]

    def _find_partial_stop(self, text: str) -> int:
        """Returns the start of the longest suffix that could begin a stop string, or len(text)."""
        ends = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        return next(ends, len(text))
