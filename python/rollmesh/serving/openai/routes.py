"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import fastapi

from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.errors import ApiError, check_model, parse_body
from rollmesh.serving.http import BodyReader
from rollmesh.serving.openai.detokenizer import IncrementalDetokenizer
from rollmesh.serving.openai.formatters import ChatFormatter, CompletionFormatter
from rollmesh.serving.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    SamplingRequest,
)
from rollmesh.serving.openai.request_builder import RequestBuilder
from rollmesh.serving.responses import EventStream, respond
from rollmesh.stages import payloads

_BATCH_TOKENS = 64  # in the chunks that a stream sends together
_MOST_ALTERNATIVES = 2**22  # of an answer that is held until it is whole


def add_text_routes(
    app: fastapi.FastAPI,
    engine_client: EngineClient,
    bodies: BodyReader,
    by_model: Mapping[str, RequestBuilder],
) -> None:
    """The first of `by_model` serves requests that name no model."""
    names = list(by_model)

    def find_builder(body: SamplingRequest) -> RequestBuilder:
        check_model(body.model, names)
        return by_model[body.model or names[0]]

    @app.post("/v1/completions")
    async def complete(request: fastapi.Request) -> fastapi.Response:
        def read(fields: dict[str, Any]) -> _Generation:
            builder = find_builder(body := parse_body(CompletionRequest, fields))
            requests = builder.for_completion(body)
            formatter = CompletionFormatter(
                body, builder.tokenizer, [each["prompt"] for each in requests]
            )
            return _Generation(
                engine_client, builder, formatter, requests, _cache_scope(request, body)
            )

        return await (await bodies.read(request, read)).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> fastapi.Response:
        def read(fields: dict[str, Any]) -> _Generation:
            builder = find_builder(body := parse_body(ChatCompletionRequest, fields))
            formatter, requests = ChatFormatter(body, builder.tokenizer), builder.for_chat(body)
            return _Generation(
                engine_client, builder, formatter, requests, _cache_scope(request, body)
            )

        return await (await bodies.read(request, read)).respond()


def _cache_scope(request: fastapi.Request, body: SamplingRequest) -> int:
    """A number for all that tells this client from others.

    A hit in the prefix cache shows in the usage and in the time. If clients shared the cache, one
    could test guesses of another's prompt.
    """
    identity = [
        request.client and request.client.host,
        request.headers.get("authorization"),
        body.cache_salt,
        body.prompt_cache_key,
        body.safety_identifier,
        body.user,
    ]
    return int.from_bytes(hashlib.sha256(ascii(identity).encode()).digest()[:8], signed=True)


class _Generation:
    """It is made on a thread, and then used on the event loop."""

    def __init__(
        self,
        engine_client: EngineClient,
        builder: RequestBuilder,
        formatter: ChatFormatter | CompletionFormatter,
        requests: list[dict[str, Any]],
        cache_scope: int,
    ) -> None:
        self._engine_client, self._formatter = engine_client, formatter
        self._requests = [payloads.pack(each | {"cache_scope": cache_scope}) for each in requests]
        self._prompt_tokens = sum(len(request["prompt"]) for request in requests)
        self._completion_tokens = 0
        self._body = body = formatter.body
        self._choices = [
            IncrementalDetokenizer(
                builder.tokenizer,
                body.stop,
                request["prompt"] if isinstance(body, CompletionRequest) else (),
            )
            for request in requests
            for _ in range(body.n)
        ]
        self._cached_tokens = 0
        self._head = {
            "id": f"{formatter.prefix}-{uuid.uuid4().hex}",
            "object": formatter.chunk if body.stream else formatter.whole,
            "created": int(time.time()),
            "model": body.model or builder.names[0],
        }

    async def respond(self) -> fastapi.Response:
        if self._body.stream:
            return EventStream(self._stream())
        async with contextlib.aclosing(self._follow()) as changes:
            async for _ in changes:
                if self._completion_tokens * self._formatter.alternatives > _MOST_ALTERNATIVES:
                    raise ApiError(
                        400,
                        f"the answer has over {_MOST_ALTERNATIVES:,} log-probabilities. Set "
                        "`stream`, or ask for fewer.",
                        code="answer_too_large",
                    )
        choices = [await self._describe(index) for index in range(len(self._choices))]
        return respond(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self) -> AsyncGenerator[list[dict[str, Any]], None]:
        options = self._body.stream_options
        async with contextlib.aclosing(self._follow()) as changes:
            async for changed in changes:
                extra = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                yield [
                    self._head | {"choices": [await self._describe(index)]} | extra
                    for index in changed
                ]
        if options.include_usage:
            yield [self._head | {"choices": [], "usage": self._usage()}]

    async def _describe(self, index: int) -> dict[str, Any]:
        delta = self._choices[index].take()
        if delta.finish and self._formatter.reads_calls:  # which searches the whole text
            return await asyncio.to_thread(self._formatter.describe, index, delta)
        return self._formatter.describe(index, delta)

    async def _follow(self) -> AsyncGenerator[list[int], None]:
        """Yields the choices that have grown, after a batch of tokens or all that there are."""
        metrics, choices = self._engine_client.metrics, self._choices
        start: float | None = time.monotonic()
        changed: list[int] = []
        try:
            with await self._engine_client.open(self._requests) as stream:
                while not stream.is_done:
                    request, kind, value = await stream.next()
                    if kind == "done":
                        self._cached_tokens += value["cached_tokens"]
                    elif (
                        kind == "report"
                        and not choices[index := request * self._body.n + value[0]].finish
                    ):
                        choices[index].add(*value[1:])
                        changed.append(index)
                        self._completion_tokens += 1
                        if (
                            choices[index].finish
                            and all(each.finish for each in choices)
                            and any(each.is_cut for each in choices)
                        ):
                            self._engine_client.close(stream)
                    if changed and (stream.events.empty() or len(changed) == _BATCH_TOKENS):
                        if start is not None:
                            metrics.first_token.observe(time.monotonic() - start)
                            start = None
                        yield sorted(set(changed))
                        changed.clear()
        finally:
            if start is None:
                metrics.tokens.labels("prompt").inc(self._prompt_tokens)
                metrics.tokens.labels("cached").inc(self._cached_tokens)
                metrics.tokens.labels("completion").inc(self._completion_tokens)

    def _usage(self) -> dict[str, Any]:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
