"""What all routes share: the key, the limits on bodies, errors, and clients that leave."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable
from typing import Any, TypeVar

import fastapi
import pydantic
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollmesh.errors import InputError
from rollmesh.serving.connections import BODY_SECONDS, Connection
from rollmesh.serving.errors import ApiError
from rollmesh.serving.event_loop import BodyExecutor, TimeSlicer
from rollmesh.serving.metrics import ServerMetrics
from rollmesh.serving.responses import BLOCK_BYTES, respond_to_error
from rollmesh.stages import payloads

T = TypeVar("T")

_CLIENT_LEFT = 499
_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_HEALTH = "/health"
_HEALTH_BODY_BYTES = 1024  # it needs no key, so it must not be a way to fill the memory
_HELD_BYTES = 2**31  # of the bodies of all open requests
_SENT_AT_ONCE = 4 * BLOCK_BYTES
# Parsing holds the GIL for a time that follows the number of values, and not of bytes. Keys,
# arrays and objects cost the most. These limits grow with one on the body that is above the usual.
_MOST_MARKS = ((b",", "commas", 2**21), (b":[{", "colons and opening brackets", 2**19))
_USUAL_BODY_BYTES = 2**24


class BodyReader:
    """Parses a request's JSON, and makes something of it, away from the event loop."""

    def __init__(self, body_bytes: int) -> None:
        self._scale = max(1, body_bytes / _USUAL_BODY_BYTES)
        self._executor = BodyExecutor()

    async def read(self, request: fastapi.Request, convert: Callable[[dict[str, Any]], T]) -> T:
        body = await request.body()
        return await self._executor.run(lambda: convert(self._parse(body)), len(body))

    def _parse(self, body: bytes) -> dict[str, Any]:
        for marks, name, count in _MOST_MARKS:
            most = int(count * self._scale)
            if len(body) > most and sum(map(body.count, marks)) > most:
                raise ApiError(
                    413,
                    f"the body has over {most:,} {name}. Send less at once, or raise the server's "
                    "--max-body-mib.",
                )
        try:
            fields = _OBJECT.validate_json(body.removeprefix(b"\xef\xbb\xbf"))
            payloads.to_text(fields)
        except pydantic.ValidationError as error:
            fault = error.errors(include_input=False)[0]["msg"]
            raise ApiError(400, f"the body must be a JSON object. {fault}.") from None
        except ValueError:
            raise ApiError(400, "the body has a number that is not finite.") from None
        return fields


class RequestMiddleware:
    """Reads the whole body before a route runs, and cancels the route if its client leaves."""

    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        body_bytes: int,
        metrics: ServerMetrics,
        slicer: TimeSlicer,
    ) -> None:
        self._app, self._key, self._body_bytes = app, key, body_bytes
        self._metrics, self._slicer = metrics, slicer
        self._room = max(_HELD_BYTES, body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def reply(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await self._send_in_slices(message, send)

        connection: Connection = scope["state"]["connection"]
        with connection.serving(), contextlib.ExitStack() as held:
            try:
                if scope["path"] != _HEALTH:
                    self._admit(scope, connection)
                with connection.awaiting_body():
                    body = await self._read_body(scope, receive, held)
                if body is not None:
                    await self._run(scope, body, receive, reply)
            except ApiError as error:
                await respond_to_error(error)(scope, receive, reply)
            except InputError as error:
                await respond_to_error(ApiError(400, str(error)))(scope, receive, reply)
            except Exception:
                if status == _CLIENT_LEFT:
                    fault = ApiError(500, "the server has failed. Its log says how.")
                    await respond_to_error(fault)(scope, receive, reply)
                raise
            finally:
                self._metrics.responses.labels(status).inc()

    def _admit(self, scope: Scope, connection: Connection) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if self._key is not None and (
            scheme.lower() != "bearer"
            or not hmac.compare_digest(key.encode("latin-1"), self._key.encode())
        ):
            raise ApiError(
                401, "send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key"
            )
        if connection.is_crowded and scope["path"] != "/metrics":
            raise ApiError(
                429,
                "the server has as many requests as its limit on open files allows. Try again "
                "shortly.",
                code="too_many_connections",
            )

    async def _read_body(
        self, scope: Scope, receive: Receive, held: contextlib.ExitStack
    ) -> bytes | None:
        """Returns None if the client has left. The body takes up room until `held` closes."""
        body = bytearray()
        size = 0

        @held.callback
        def give_back() -> None:
            self._room += size

        most = _HEALTH_BODY_BYTES if scope["path"] == _HEALTH else self._body_bytes
        announced = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(announced, size) <= most:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    if len(message["body"]) > self._room:
                        raise ApiError(
                            429,
                            "the open requests' bodies fill the server. Try again shortly.",
                            code="queue_full",
                        )
                    body += message["body"]
                    self._room -= len(body) - size
                    size = len(body)
                    if not message.get("more_body") and size <= most:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive in {BODY_SECONDS} s.") from None
        remedy = (
            "Send none."
            if scope["path"] == _HEALTH
            else "The server's --max-body-mib sets that limit."
        )
        raise ApiError(413, f"the body has over {most:,} bytes. {remedy}")

    async def _send_in_slices(self, message: Message, send: Send) -> None:
        """A client that does not read then holds up its own response, and fills no buffer."""
        body, start = message.get("body", b""), 0
        while len(body) - start > _SENT_AT_ONCE:
            await send({**message, "body": body[start : start + _SENT_AT_ONCE], "more_body": True})
            start += _SENT_AT_ONCE
            await self._slicer.pause()
        await send({**message, "body": body[start:]} if start else message)
        if message.get("more_body"):
            await self._slicer.pause()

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
