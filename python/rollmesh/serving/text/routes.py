"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastapi

from rollmesh.serving.errors import read_form
from rollmesh.serving.gateway import Gateway
from rollmesh.serving.http import EventStream, read_json, respond
from rollmesh.serving.text.choices import Choice
from rollmesh.serving.text.forms import Chat, Completion
from rollmesh.serving.text.prompts import Prompts
from rollmesh.serving.text.shapes import ChatShape, CompletionShape


def add_text_routes(app: fastapi.FastAPI, gateway: Gateway, prompts: Prompts) -> None:
    # A long prompt would hold up every stream, and a tokenizer encodes on one thread at a time.
    encoder = ThreadPoolExecutor(1)

    async def encode(read: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        return await asyncio.wrap_future(encoder.submit(read))

    @app.post("/v1/completions")
    async def complete(request: fastapi.Request) -> fastapi.Response:
        form = read_form(Completion, await read_json(request))
        requests = await encode(lambda: prompts.for_completion(form))
        shape = CompletionShape(form, prompts.tokenizer, [each["prompt"] for each in requests])
        return await _Answer(gateway, prompts, shape, requests).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> fastapi.Response:
        form = read_form(Chat, await read_json(request))
        requests = await encode(lambda: prompts.for_chat(form))
        return await _Answer(
            gateway, prompts, ChatShape(form, prompts.tokenizer), requests
        ).respond()


class _Answer:
    def __init__(
        self,
        gateway: Gateway,
        prompts: Prompts,
        shape: ChatShape | CompletionShape,
        requests: list[dict[str, Any]],
    ) -> None:
        self._gateway, self._shape, self._requests = gateway, shape, requests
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
        async for _ in self._follow():
            pass
        choices = [
            self._shape.describe(index, choice.take()) for index, choice in enumerate(self._choices)
        ]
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
                    self._head
                    | {"choices": [self._shape.describe(index, self._choices[index].take())]}
                    | extra
                    for index in changed
                ]
        if options.include_usage:
            yield [self._head | {"choices": [], "usage": self._usage()}]

    async def _follow(self) -> AsyncGenerator[list[int], None]:
        """Yields the choices that have grown, whenever there is nothing more to read."""
        metrics, choices = self._gateway.metrics, self._choices
        start: float | None = time.monotonic()
        changed: set[int] = set()
        try:
            with self._gateway.open(self._requests) as channel:
                while not channel.is_done:
                    request, kind, value = await channel.next()
                    if kind == "done":
                        self._cached_tokens += value["cached_tokens"]
                    elif (
                        kind == "report"
                        and not choices[index := request * self._form.n + value[0]].finish
                    ):
                        choices[index].add(*value[1:])
                        changed.add(index)
                        if (
                            choices[index].finish
                            and all(each.finish for each in choices)
                            and any(each.is_cut for each in choices)
                        ):
                            self._gateway.close(channel)
                    if changed and channel.events.empty():
                        if start is not None:
                            metrics.first_token.observe(time.monotonic() - start)
                            start = None
                        yield sorted(changed)
                        changed.clear()
        finally:
            if start is None:
                usage = self._usage()
                metrics.tokens.labels("prompt").inc(usage["prompt_tokens"])
                metrics.tokens.labels("cached").inc(self._cached_tokens)
                metrics.tokens.labels("completion").inc(usage["completion_tokens"])

    def _usage(self) -> dict[str, Any]:
        prompt = sum(len(request["prompt"]) for request in self._requests)
        completion = sum(choice.count for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
