"""Implements the `/v1/completions` and `/v1/chat/completions` routes."""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
from rollmesh.serving.openai.request_builder import RequestBuilder, has_images
from rollmesh.serving.responses import EventStream, respond
from rollmesh.stages import payloads

_IMAGE_THREADS = 4
_BATCH_TOKENS = 64  # the most tokens that a stream sends in one write
# The most `top_logprobs` entries in a response that is not streamed, and so is held in memory.
_MAX_TOP_LOGPROBS = 2**22


def add_text_routes(
    app: fastapi.FastAPI,
    engine_client: EngineClient,
    body_reader: BodyReader,
    builders: Mapping[str, RequestBuilder],
) -> None:
    """`builders` is keyed by model name. Its first entry serves requests that name no model."""
    names = list(builders)
    # Fetching and decoding images can take seconds, which other requests must not wait behind.
    image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")

    def find_builder(body: SamplingRequest) -> RequestBuilder:
        check_model(body.model, names)
        return builders[body.model or names[0]]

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

        return await (await body_reader.read(request, read)).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> fastapi.Response:
        def build(body: ChatCompletionRequest) -> _Generation:
            builder = find_builder(body)
            formatter, requests = ChatFormatter(body, builder.tokenizer), builder.for_chat(body)
            return _Generation(
                engine_client, builder, formatter, requests, _cache_scope(request, body)
            )

        def read(fields: dict[str, Any]) -> _Generation | ChatCompletionRequest:
            body = parse_body(ChatCompletionRequest, fields)
            return body if has_images(body) else build(body)

        result = await body_reader.read(request, read)
        if isinstance(result, ChatCompletionRequest):
            result = await asyncio.wrap_future(image_threads.submit(build, result))
        return await result.respond()


def _cache_scope(request: fastapi.Request, body: SamplingRequest) -> int:
    """Returns a hash of the client's identity, which becomes part of the prefix cache's key.

    A cache hit shows in a response's usage and latency. If clients shared the cache, one client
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
    """Runs one HTTP request on the engine, and builds its response.

    It is constructed on a thread of the body reader, and then used only on the event loop.
    """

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
        self._common_fields = {
            "id": f"{formatter.id_prefix}-{uuid.uuid4().hex}",
            "object": formatter.chunk_object_type if body.stream else formatter.object_type,
            "created": int(time.time()),
            "model": body.model or builder.names[0],
        }

    async def respond(self) -> fastapi.Response:
        if self._body.stream:
            return EventStream(self._stream())
        async with contextlib.aclosing(self._generate()) as changes:
            async for _ in changes:
                if self._completion_tokens * self._formatter.top_logprobs > _MAX_TOP_LOGPROBS:
                    raise ApiError(
                        400,
                        f"the answer has over {_MAX_TOP_LOGPROBS:,} log-probabilities. Set "
                        "`stream`, or ask for fewer.",
                        code="answer_too_large",
                    )
        choices = [await self._format_choice(index) for index in range(len(self._choices))]
        return respond(self._common_fields | {"choices": choices, "usage": self._usage()})

    async def _stream(self) -> AsyncGenerator[list[dict[str, Any]], None]:
        options = self._body.stream_options
        async with contextlib.aclosing(self._generate()) as changes:
            async for changed in changes:
                extra = (
                    {"usage": self._usage() if options.continuous_usage_stats else None}
                    if options.include_usage
                    else {}
                )
                yield [
                    self._common_fields | {"choices": [await self._format_choice(index)]} | extra
                    for index in changed
                ]
        if options.include_usage:
            yield [self._common_fields | {"choices": [], "usage": self._usage()}]

    async def _format_choice(self, index: int) -> dict[str, Any]:
        delta = self._choices[index].take()
        # Parsing tool calls searches the whole text, which is too slow for the event loop.
        if delta.finish and self._formatter.parses_tool_calls:
            return await asyncio.to_thread(self._formatter.format_choice, index, delta)
        return self._formatter.format_choice(index, delta)

    async def _generate(self) -> AsyncGenerator[list[int], None]:
        """Submits the requests, and yields the indices of the choices that have new tokens.

        It yields after every _BATCH_TOKENS tokens, and whenever no further event is waiting.
        """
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
                        # A report is [sample, token id, log-probability, finish reason, top
                        # log-probabilities].
                        choices[index].add(*value[1:])
                        changed.append(index)
                        self._completion_tokens += 1
                        if (
                            choices[index].finish
                            and all(each.finish for each in choices)
                            and any(each.stopped_early for each in choices)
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
