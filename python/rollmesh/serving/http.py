"""What all routes share: the key, the body's limit, errors, and clients that leave."""

import asyncio
import contextlib
import hmac
import json
from collections.abc import AsyncGenerator
from typing import Any

import fastapi
import pydantic
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollmesh import bundles
from rollmesh.errors import InputError
from rollmesh.serving.errors import ApiError
from rollmesh.serving.metrics import Metrics

_BODY_SECONDS = 120
_CLIENT_LEFT = 499
_OBJECT = pydantic.TypeAdapter(dict[str, Any])


def respond(value: object, status: int = 200) -> fastapi.Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return fastapi.Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


def respond_to_error(error: ApiError) -> fastapi.Response:
    return respond({"error": error.describe()}, error.status)


async def read_json(request: fastapi.Request) -> dict[str, Any]:
    try:
        fields = _OBJECT.validate_json((await request.body()).removeprefix(b"\xef\xbb\xbf"))
        bundles.to_text(fields)
    except pydantic.ValidationError as error:
        raise ApiError(
            400, f"the body must be a JSON object. {error.errors()[0]['msg']}."
        ) from None
    except ValueError:
        raise ApiError(400, "the body has a number that is not finite.") from None
    return fields


class EventStream(fastapi.Response):
    """Its headers wait for the first events, so that an early error has its own status."""

    def __init__(self, batches: AsyncGenerator[list[dict[str, Any]], None]) -> None:
        super().__init__()
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(values: list[str], *, ends: bool = False) -> None:
            body = "".join(f"data: {value}\n\n" for value in values).encode()
            await send({"type": "http.response.body", "body": body, "more_body": not ends})

        async with contextlib.aclosing(self._batches) as batches:
            first = await anext(batches)
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write([json.dumps(value) for value in first])
            try:
                async for batch in batches:
                    await write([json.dumps(value) for value in batch])
            except ApiError as error:
                await write([json.dumps({"error": error.describe()})], ends=True)
            else:
                await write(["[DONE]"], ends=True)


class Guard:
    """Reads the whole body before a route runs, and cancels the route if its client leaves."""

    def __init__(self, app: ASGIApp, key: str | None, body_bytes: int, metrics: Metrics) -> None:
        self._app, self._key, self._body_bytes, self._metrics = app, key, body_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            if (body := await self._read_body(scope, receive)) is not None:
                await self._run(scope, body, receive, note_status)
        except ApiError as error:
            await respond_to_error(error)(scope, receive, note_status)
        except InputError as error:
            await respond_to_error(ApiError(400, str(error)))(scope, receive, note_status)
        except Exception:
            if status == _CLIENT_LEFT:
                fault = ApiError(500, "the server has failed. Its log says how.")
                await respond_to_error(fault)(scope, receive, note_status)
            raise
        finally:
            self._metrics.responses.labels(status).inc()

    def _check_key(self, scope: Scope) -> None:
        if self._key is None or scope["path"] == "/health":
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            key.encode("latin-1"), self._key.encode()
        ):
            raise ApiError(
                401, "send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        body = bytearray()
        announced = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while max(announced, len(body)) <= self._body_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message["body"]
                    if not message.get("more_body") and len(body) <= self._body_bytes:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive in {_BODY_SECONDS} s.") from None
        raise ApiError(
            413,
            f"the body has over {self._body_bytes:,} bytes. The server's --max-body-mib sets that "
            "limit.",
        )

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        route = asyncio.ensure_future(self._app(scope, replay, send))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await route
