"""Handles what all routes share: the API key, body limits, errors and client disconnects."""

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

_CLIENT_LEFT = 499  # nginx's status for a client that disconnects before the response
_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_HEALTH = "/health"
# /health needs no API key, so it must not let anyone fill the server's memory.
_HEALTH_BODY_BYTES = 1024
_MAX_TOTAL_BODY_BYTES = 2**31  # summed over all open requests
_SEND_CHUNK_BYTES = 4 * BLOCK_BYTES
# The time for which the JSON parser holds the GIL depends on the number of values, not of bytes,
# and keys, arrays and objects cost the most. Counting punctuation bounds that number before
# parsing. The limits grow in proportion when --max-body-mib is above its default.
_PUNCTUATION_LIMITS = ((b",", "commas", 2**21), (b":[{", "colons and opening brackets", 2**19))
DEFAULT_BODY_BYTES = 2**24


class BodyReader:
    """Parses a request's JSON body, and converts it, on a thread outside the event loop."""

    def __init__(self, max_body_bytes: int) -> None:
        self._scale = max(1, max_body_bytes / DEFAULT_BODY_BYTES)
        self._executor = BodyExecutor()

    async def read(self, request: fastapi.Request, convert: Callable[[dict[str, Any]], T]) -> T:
        body = await request.body()

        def parse_and_convert() -> T:
            try:
                return convert(self._parse(body))
            except InputError as error:
                # The error ends up in a reference cycle. If its traceback kept the parsed body, the
                # garbage collector would stall the event loop to scan and free that.
                error.__context__ = None
                raise error.with_traceback(None) from None

        return await self._executor.run(parse_and_convert, len(body))

    def _parse(self, body: bytes) -> dict[str, Any]:
        for characters, name, count in _PUNCTUATION_LIMITS:
            limit = int(count * self._scale)
            if len(body) > limit and sum(map(body.count, characters)) > limit:
                raise ApiError(
                    413,
                    f"the body has over {limit:,} {name}. Send less at once, or raise the server's "
                    "--max-body-mib.",
                )
        try:
            fields = _OBJECT.validate_json(body.removeprefix(b"\xef\xbb\xbf"))
            payloads.to_text(fields)  # raises ValueError for NaN and infinity
        except pydantic.ValidationError as error:
            fault = error.errors(include_input=False)[0]["msg"]
            raise ApiError(400, f"the body must be a JSON object. {fault}.") from None
        except ValueError:
            raise ApiError(400, "the body has a number that is not finite.") from None
        return fields


def has_key(scope: Scope, key: str) -> bool:
    """Whether a request has the key, as either OpenAI's or Anthropic's clients send it."""
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")
    return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given)


class RequestMiddleware:
    """Checks the API key, reads the whole body, and then runs the route.

    It turns errors into responses, and cancels the route if the client disconnects.
    """

    def __init__(
        self,
        app: ASGIApp,
        authorize: Callable[[Scope], None],
        max_body_bytes: int,
        metrics: ServerMetrics,
        slicer: TimeSlicer,
    ) -> None:
        """`authorize` raises an ApiError to refuse a request, and may change its scope."""
        self._app, self._authorize, self._max_body_bytes = app, authorize, max_body_bytes
        self._metrics, self._slicer = metrics, slicer
        self._free_bytes = max(_MAX_TOTAL_BODY_BYTES, max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def reply(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await self._send_in_slices(message, send)

        connection: Connection = scope["state"]["connection"]
        with connection.serving(), contextlib.ExitStack() as cleanup:
            try:
                if scope["path"] != _HEALTH:
                    self._admit(scope, connection)
                with connection.awaiting_body():
                    body = await self._read_body(scope, receive, cleanup)
                if body is not None:
                    await self._run(scope, body, receive, reply)
            except ApiError as error:
                await respond_to_error(error, scope)(scope, receive, reply)
            except InputError as error:
                await respond_to_error(ApiError(400, str(error)), scope)(scope, receive, reply)
            except Exception:
                if status == _CLIENT_LEFT:
                    fault = ApiError(500, "the server has failed. Its log says how.")
                    await respond_to_error(fault, scope)(scope, receive, reply)
                raise
            finally:
                self._metrics.responses.labels(status).inc()

    def _admit(self, scope: Scope, connection: Connection) -> None:
        self._authorize(scope)
        if connection.is_crowded and scope["path"] != "/metrics":
            raise ApiError(
                429,
                "the server has as many requests as its limit on open files allows. Try again "
                "shortly.",
                code="too_many_connections",
            )

    async def _read_body(
        self, scope: Scope, receive: Receive, cleanup: contextlib.ExitStack
    ) -> bytes | None:
        """Returns the body, or None if the client has disconnected.

        The body counts against the limit for all open requests until `cleanup` closes.
        """
        body = bytearray()
        size = 0

        @cleanup.callback
        def release() -> None:
            self._free_bytes += size

        limit = _HEALTH_BODY_BYTES if scope["path"] == _HEALTH else self._max_body_bytes
        content_length = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(content_length, size) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    if len(message["body"]) > self._free_bytes:
                        raise ApiError(
                            429,
                            "the open requests' bodies fill the server. Try again shortly.",
                            code="queue_full",
                        )
                    body += message["body"]
                    self._free_bytes -= len(body) - size
                    size = len(body)
                    if not message.get("more_body") and size <= limit:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive in {BODY_SECONDS} s.") from None
        remedy = (
            "Send none."
            if scope["path"] == _HEALTH
            else "The server's --max-body-mib sets that limit."
        )
        raise ApiError(413, f"the body has over {limit:,} bytes. {remedy}")

    async def _send_in_slices(self, message: Message, send: Send) -> None:
        """Sends a large body in chunks, so a client that does not read cannot fill a buffer."""
        body, start = message.get("body", b""), 0
        while len(body) - start > _SEND_CHUNK_BYTES:
            await send(
                {**message, "body": body[start : start + _SEND_CHUNK_BYTES], "more_body": True}
            )
            start += _SEND_CHUNK_BYTES
            await self._slicer.pause()
        await send({**message, "body": body[start:]} if start else message)
        if message.get("more_body"):
            await self._slicer.pause()

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        route = asyncio.ensure_future(self._app(scope, replay, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await route
