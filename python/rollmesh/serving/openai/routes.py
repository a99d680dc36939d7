"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import fastapi

from rollmesh.serving.engine_client import Gateway
from rollmesh.serving.errors import ApiError, check_model, read_form
from rollmesh.serving.http import BodyReader
from rollmesh.serving.openai.detokenizer import Choice
from rollmesh.serving.openai.formatters import ChatShape, CompletionShape
from rollmesh.serving.openai.protocol import Chat, Completion, Sampled
from rollmesh.serving.openai.request_builder import Prompts
from rollmesh.serving.responses import EventStream, respond
from rollmesh.stages import payloads

_BATCH_TOKENS = 64  # in the chunks that a stream sends together
_MOST_ALTERNATIVES = 2**22  # of an answer that is held until it is whole


def add_text_routes(
    app: fastapi.FastAPI, gateway: Gateway, bodies: BodyReader, by_model: Mapping[str, Prompts]
) -> None:
    """The first of `by_model` serves requests that name no model."""
    names = list(by_model)

    def find_prompts(form: Sampled) -> Prompts:
        check_model(form.model, names)
        return by_model[form.model or names[0]]

    @app.post("/v1/completions")
    async def complete(request: fastapi.Request) -> fastapi.Response:
        def read(fields: dict[str, Any]) -> _Answer:
            prompts = find_prompts(form := read_form(Completion, fields))
            requests = prompts.for_completion(form)
            shape = CompletionShape(form, prompts.tokenizer, [each["prompt"] for each in requests])
            return _Answer(gateway, prompts, shape, requests, _cache_scope(request, form))

        return await (await bodies.read(request, read)).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> fastapi.Response:
        def read(fields: dict[str, Any]) -> _Answer:
            prompts = find_prompts(form := read_form(Chat, fields))
            shape, requests = ChatShape(form, prompts.tokenizer), prompts.for_chat(form)
            return _Answer(gateway, prompts, shape, requests, _cache_scope(request, form))

        return await (await bodies.read(request, read)).respond()


def _cache_scope(request: fastapi.Request, form: Sampled) -> int:
    """A number for all that tells this client from others.

    A hit in the prefix cache shows in the usage and in the time. If clients shared the cache, one
    could test guesses of another's prompt.
    """
    identity = [
        request.client and request.client.host,
        request.headers.get("authorization"),
        form.cache_salt,
        form.prompt_cache_key,
        form.safety_identifier,
        form.user,
    ]
    return int.from_bytes(hashlib.sha256(ascii(identity).encode()).digest()[:8], signed=True)


class _Answer:
    """It is made on a thread, and then used on the event loop."""

    def __init__(
        self,
        gateway: Gateway,
        prompts: Prompts,
        shape: ChatShape | CompletionShape,
        requests: list[dict[str, Any]],
        cache_scope: int,
    ) -> None:
        self._gateway, self._shape = gateway, shape
        self._requests = [payloads.pack(each | {"cache_scope": cache_scope}) for each in requests]
        self._prompt_tokens = sum(len(request["prompt"]) for request in requests)
        self._completion_tokens = 0
        self._form = form = shape.form
        self._choices = [
            Choice(
                prompts.tokenizer,
                form.stop,
                request["prompt"] if isinstance(form, Completion) else (),
            )
            for request in requests
            for _ in range(form.n)
        ]
        self._cached_tokens = 0
        self._head = {
            "id": f"{shape.prefix}-{uuid.uuid4().hex}",
            "object": shape.chunk if form.stream else shape.whole,
            "created": int(time.time()),
            "model": form.model or prompts.names[0],
        }

    async def respond(self) -> fastapi.Response:
        if self._form.stream:
            return EventStream(self._stream())
        async with contextlib.aclosing(self._follow()) as changes:
            async for _ in changes:
                if self._completion_tokens * self._shape.alternatives > _MOST_ALTERNATIVES:
                    raise ApiError(
                        400,
                        f"the answer has over {_MOST_ALTERNATIVES:,} log-probabilities. Set "
                        "`stream`, or ask for fewer.",
                        code="answer_too_large",
                    )
        choices = [await self._describe(index) for index in range(len(self._choices))]
        return respond(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self) -> AsyncGenerator[list[dict[str, Any]], None]:
        options = self._form.stream_options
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
        piece = self._choices[index].take()
        if piece.finish and self._shape.reads_calls:  # which searches the whole text
            return await asyncio.to_thread(self._shape.describe, index, piece)
        return self._shape.describe(index, piece)

    async def _follow(self) -> AsyncGenerator[list[int], None]:
        """Yields the choices that have grown, after a batch of tokens or all that there are."""
        metrics, choices = self._gateway.metrics, self._choices
        start: float | None = time.monotonic()
        changed: list[int] = []
        try:
            with await self._gateway.open(self._requests) as channel:
                while not channel.is_done:
                    request, kind, value = await channel.next()
                    if kind == "done":
                        self._cached_tokens += value["cached_tokens"]
                    elif (
                        kind == "report"
                        and not choices[index := request * self._form.n + value[0]].finish
                    ):
                        choices[index].add(*value[1:])
                        changed.append(index)
                        self._completion_tokens += 1
                        if (
                            choices[index].finish
                            and all(each.finish for each in choices)
                            and any(each.is_cut for each in choices)
                        ):
                            self._gateway.close(channel)
                    if changed and (channel.events.empty() or len(changed) == _BATCH_TOKENS):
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
