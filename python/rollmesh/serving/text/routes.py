"""Declares the text routes, and reads each request's body off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastapi

from rollmesh.serving.errors import parse_body
from rollmesh.serving.http import BodyReader
from rollmesh.serving.responses import respond
from rollmesh.serving.text.anthropic_messages import MessageExchange
from rollmesh.serving.text.anthropic_protocol import MessagesRequest, TokenCountRequest
from rollmesh.serving.text.chat import ChatCompletionExchange, ChatExchange
from rollmesh.serving.text.completions import CompletionExchange
from rollmesh.serving.text.openai_responses import ResponseExchange
from rollmesh.serving.text.protocol import ChatCompletionRequest, CompletionRequest
from rollmesh.serving.text.request_builder import has_images
from rollmesh.serving.text.responses_protocol import ResponsesRequest
from rollmesh.serving.text.session import Session

_IMAGE_THREADS = 4


def add_text_routes(
    app: fastapi.FastAPI,
    body_reader: BodyReader,
    find_session: Callable[[fastapi.Request], Session],
) -> None:
    # Fetching and decoding images can take seconds, which other requests must not wait behind.
    image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")

    async def read_chat(
        request: fastapi.Request, open_exchange: Callable[[Session, dict[str, Any]], ChatExchange]
    ) -> ChatExchange:
        def read(fields: dict[str, Any]) -> ChatExchange:
            exchange = open_exchange(find_session(request), fields)
            if not has_images(exchange.chat):
                exchange.prepare()
            return exchange

        exchange = await body_reader.read(request, read)
        if has_images(exchange.chat):
            await asyncio.wrap_future(image_threads.submit(exchange.prepare))
        return exchange

    @app.post("/v1/completions")
    async def complete(request: fastapi.Request) -> fastapi.Response:
        def read(fields: dict[str, Any]) -> CompletionExchange:
            return CompletionExchange(find_session(request), parse_body(CompletionRequest, fields))

        return await (await body_reader.read(request, read)).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> fastapi.Response:
        def read(session: Session, fields: dict[str, Any]) -> ChatExchange:
            return ChatCompletionExchange(session, parse_body(ChatCompletionRequest, fields))

        return await (await read_chat(request, read)).respond()

    @app.post("/v1/responses")
    async def create_response(request: fastapi.Request) -> fastapi.Response:
        def read(session: Session, fields: dict[str, Any]) -> ChatExchange:
            return ResponseExchange(session, parse_body(ResponsesRequest, fields))

        return await (await read_chat(request, read)).respond()

    @app.post("/v1/messages")
    async def create_message(request: fastapi.Request) -> fastapi.Response:
        def read(session: Session, fields: dict[str, Any]) -> ChatExchange:
            return MessageExchange(session, parse_body(MessagesRequest, fields))

        return await (await read_chat(request, read)).respond()

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: fastapi.Request) -> fastapi.Response:
        def read(session: Session, fields: dict[str, Any]) -> ChatExchange:
            return MessageExchange(session, parse_body(TokenCountRequest, fields))

        return respond({"input_tokens": (await read_chat(request, read)).generation.prompt_tokens})
