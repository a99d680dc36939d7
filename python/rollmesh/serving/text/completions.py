"""Answers `/v1/completions`."""

import itertools
from collections.abc import Iterator

import fastapi

from rollmesh.serving.text.detokenizer import ChoiceDelta, Token
from rollmesh.serving.text.generation import Choice, Generation
from rollmesh.serving.text.openai_chunks import (
    Fields,
    name_token,
    respond_with_choices,
    token_bytes,
)
from rollmesh.serving.text.protocol import CompletionRequest
from rollmesh.serving.text.session import Session


class CompletionExchange:
    def __init__(self, session: Session, body: CompletionRequest) -> None:
        builder = session.find_builder(body)
        prompts = builder.for_completion(body)
        self._body, self._tokenizer = body, builder.tokenizer
        self._generation = Generation(
            session.engine_client, builder, prompts, session.route(body), session.running, "cmpl-"
        )
        self._echoes = [builder.tokenizer.decode(each.ids) if body.echo else "" for each in prompts]
        self._started: set[int] = set()  # the choices that have sent a chunk

    async def respond(self) -> fastapi.Response:
        return await respond_with_choices(self._generation, "text_completion", self._format, {})

    def _format(self, choice: Choice, delta: ChoiceDelta) -> Fields:
        body, is_first = self._body, choice.index not in self._started
        self._started.add(choice.index)
        echo = self._echoes[choice.index // body.n]
        fields: Fields = {"text": echo * is_first + delta.text}
        if is_first and body.return_token_ids:
            fields["prompt_token_ids"] = choice.prompt.ids
        if body.logprobs is None:
            return fields
        # The first token of a prompt has no log-probability.
        first = choice.prompt.ids[:1] if is_first and body.echo else []
        scored = self._generation.scored_prompts[choice.index // body.n] if first else []
        tokens = scored + delta.tokens
        nulls = [None] * len(first)
        fields["logprobs"] = {
            "tokens": map(self._name, itertools.chain(first, (token.id for token in tokens))),
            "token_logprobs": itertools.chain(nulls, (token.log_prob for token in tokens)),
            "top_logprobs": itertools.chain(nulls, map(self._list_top, tokens)),
            "text_offset": itertools.chain(
                self._list_offsets(choice.prompt.ids if first else [], len(echo)),
                (len(echo) + token.offset for token in delta.tokens),
            ),
        }
        return fields

    def _list_top(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, value in (*token.top_logprobs, (token.id, token.log_prob)):
            top.setdefault(self._name(each), value)  # of two tokens with one text, the likelier
        return top

    def _list_offsets(self, ids: list[int], length: int) -> Iterator[int]:
        """Yields where each token of a prompt begins in its echo, which has that `length`."""
        offset = 0
        for token in ids:
            yield min(offset, length)
            if token not in self._tokenizer.special_tokens:
                # In UTF-8, every character has one byte that is no continuation byte.
                offset += sum(byte & 0xC0 != 0x80 for byte in token_bytes(self._tokenizer, token))

    def _name(self, token: int) -> str:
        if self._generation.body.return_tokens_as_token_ids:
            return name_token(token)
        data = token_bytes(self._tokenizer, token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
