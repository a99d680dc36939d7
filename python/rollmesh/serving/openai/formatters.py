"""A choice, or a piece of one, as each route's JSON.

What is said of each token is an iterator, which does its work while the response is written.
"""

import functools
from typing import Any

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.openai.detokenizer import Piece
from rollmesh.serving.openai.protocol import Chat, Completion, Sampled
from rollmesh.serving.openai.tool_calls import CallReader


@functools.lru_cache(2**18)
def _spell(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.spell(token)


def _describe_any(form: Sampled, index: int, piece: Piece) -> dict[str, Any]:
    ids = {"token_ids": (token.id for token in piece.tokens)} if form.return_token_ids else {}
    return {"index": index, "finish_reason": piece.finish, "logprobs": None, **ids}


class CompletionShape:
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, form: Completion, tokenizer: Tokenizer, prompts: list[list[int]]) -> None:
        self.form, self._tokenizer = form, tokenizer
        self.alternatives = form.logprobs or 0
        self.reads_calls = False
        # Each is sent once.
        self._echoes = {
            (number * form.n) + sample: text
            for number, text in enumerate(map(tokenizer.decode, prompts if form.echo else ()))
            for sample in range(form.n)
        }

    def describe(self, index: int, piece: Piece) -> dict[str, Any]:
        choice = _describe_any(self.form, index, piece) | {
            "text": self._echoes.pop(index, "") + piece.text
        }
        if self.form.logprobs is not None:
            choice["logprobs"] = {
                "tokens": (self._name(token.id) for token in piece.tokens),
                "token_logprobs": (token.log_prob for token in piece.tokens),
                "top_logprobs": (
                    {
                        self._name(each): value
                        for each, value in (*token.alternatives, (token.id, token.log_prob))
                    }
                    for token in piece.tokens
                ),
                "text_offset": (token.offset for token in piece.tokens),
            }
        return choice

    def _name(self, token: int) -> str:
        data = _spell(self._tokenizer, token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatShape:
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, form: Chat, tokenizer: Tokenizer) -> None:
        self.form, self._tokenizer = form, tokenizer
        self.alternatives = form.top_logprobs
        self.reads_calls = bool(form.tools)
        self._readers: dict[int, CallReader] = {}

    def describe(self, index: int, piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if index not in self._readers:
            message["role"], self._readers[index] = "assistant", CallReader(self.form)
        message["content"], calls = self._readers[index].read(
            piece.text, is_last=bool(piece.finish)
        )
        if calls:
            message["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
            piece.finish = "tool_calls"
        choice = _describe_any(self.form, index, piece) | {
            "delta" if self.form.stream else "message": message
        }
        if self.form.logprobs:
            content = (
                self._rate(token.id, token.log_prob)
                | {"top_logprobs": [self._rate(*each) for each in token.alternatives]}
                for token in piece.tokens
            )
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _rate(self, token: int, log_prob: float) -> dict[str, Any]:
        data = _spell(self._tokenizer, token)
        return {"token": data.decode(errors="replace"), "logprob": log_prob, "bytes": list(data)}
