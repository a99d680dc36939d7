"""Formats a choice, or a streamed delta of one, as the JSON of each OpenAI route.

Per-token fields such as `logprobs` are generators, so they are computed a block at a time while the
response is written.
"""

import functools
from typing import Any

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.openai.detokenizer import ChoiceDelta
from rollmesh.serving.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    SamplingRequest,
)
from rollmesh.serving.openai.tool_calls import StreamingToolParser


@functools.lru_cache(2**18)
def _token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token)


def _format_common(body: SamplingRequest, index: int, delta: ChoiceDelta) -> dict[str, Any]:
    ids = {"token_ids": (token.id for token in delta.tokens)} if body.return_token_ids else {}
    return {"index": index, "finish_reason": delta.finish, "logprobs": None, **ids}


class CompletionFormatter:
    id_prefix, object_type, chunk_object_type = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: CompletionRequest, tokenizer: Tokenizer, prompts: list[list[int]]
    ) -> None:
        self.body, self._tokenizer = body, tokenizer
        self.top_logprobs = body.logprobs or 0
        self.parses_tool_calls = False
        # With `echo`, these are the prompts' texts by choice index. Each is removed once sent.
        self._echoes = {
            (number * body.n) + sample: text
            for number, text in enumerate(map(tokenizer.decode, prompts if body.echo else ()))
            for sample in range(body.n)
        }

    def format_choice(self, index: int, delta: ChoiceDelta) -> dict[str, Any]:
        choice = _format_common(self.body, index, delta) | {
            "text": self._echoes.pop(index, "") + delta.text
        }
        if self.body.logprobs is not None:
            choice["logprobs"] = {
                "tokens": (self._token_text(token.id) for token in delta.tokens),
                "token_logprobs": (token.log_prob for token in delta.tokens),
                "top_logprobs": (
                    {
                        self._token_text(each): value
                        for each, value in (*token.top_logprobs, (token.id, token.log_prob))
                    }
                    for token in delta.tokens
                ),
                "text_offset": (token.offset for token in delta.tokens),
            }
        return choice

    def _token_text(self, token: int) -> str:
        data = _token_bytes(self._tokenizer, token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatFormatter:
    id_prefix, object_type, chunk_object_type = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )

    def __init__(self, body: ChatCompletionRequest, tokenizer: Tokenizer) -> None:
        self.body, self._tokenizer = body, tokenizer
        self.top_logprobs = body.top_logprobs
        self.parses_tool_calls = bool(body.tools)
        self._parsers: dict[int, StreamingToolParser] = {}

    def format_choice(self, index: int, delta: ChoiceDelta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if index not in self._parsers:
            message["role"], self._parsers[index] = "assistant", StreamingToolParser(self.body)
        message["content"], calls = self._parsers[index].parse(
            delta.text, is_last=bool(delta.finish)
        )
        if calls:
            message["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
            delta.finish = "tool_calls"
        choice = _format_common(self.body, index, delta) | {
            "delta" if self.body.stream else "message": message
        }
        if self.body.logprobs:
            content = (
                self._format_logprob(token.id, token.log_prob)
                | {"top_logprobs": [self._format_logprob(*each) for each in token.top_logprobs]}
                for token in delta.tokens
            )
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _format_logprob(self, token: int, log_prob: float) -> dict[str, Any]:
        data = _token_bytes(self._tokenizer, token)
        return {"token": data.decode(errors="replace"), "logprob": log_prob, "bytes": list(data)}
