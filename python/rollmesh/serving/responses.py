"""Writes JSON and server-sent events in blocks, so that no response stalls the event loop."""

import base64
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, NamedTuple

import fastapi
import torch
from starlette.types import Receive, Scope, Send

from rollmesh.serving.errors import ApiError

BLOCK_BYTES = 2**16
_SLICE_BYTES = 3 * 2**14  # a multiple of 3, so that base64 adds no padding between slices
_SLICE_VALUES = 2048
_SLICE_ITEMS = 16
_SCALARS = {int, float, bool, type(None)}
_to_json = json.JSONEncoder(allow_nan=False, default=list).encode


class DataUrl(NamedTuple):
    """Bytes that `write_json` writes as a base64 `data:` URL."""

    media_type: str
    data: bytes


def write_json(value: object) -> Iterator[bytes]:
    """Yields the JSON of `value` in blocks.

    Only the last block is shorter than BLOCK_BYTES, and it may be empty. Bytes become base64, and
    tensors and iterators become arrays. An iterator's items are not split, so they must be small.
    """
    block = bytearray()
    for piece in _write(value):
        block += piece.encode()
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)


def _write(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{_to_json(key)}: "
            yield from _write(item)
        yield "}"
    elif isinstance(value, DataUrl):
        yield f'"data:{value.media_type};base64,'
        yield from itertools.islice(_write(value.data), 1, None)  # skips the opening quote
    elif isinstance(value, str | bytes):
        yield '"'
        for start in range(0, len(value), _SLICE_BYTES):
            part = value[start : start + _SLICE_BYTES]
            yield _to_json(part)[1:-1] if isinstance(part, str) else base64.b64encode(part).decode()
        yield '"'
    elif isinstance(value, torch.Tensor) and value.numel() <= _SLICE_VALUES:
        yield _to_json(value.tolist())
    elif isinstance(value, list | torch.Tensor | Iterator):
        yield "["
        for index, pieces in enumerate(_write_items(value)):
            yield ", " if index else ""
            yield from pieces
        yield "]"
    else:
        yield _to_json(value)


def _write_items(
    items: list[Any] | torch.Tensor | Iterator[Any],
) -> Iterator[Iterator[str] | Sequence[str]]:
    """Yields the JSON of each large item, or of a chunk of small items joined by commas."""
    if isinstance(items, list):
        for start in range(0, len(items), _SLICE_VALUES):
            chunk = items[start : start + _SLICE_VALUES]
            if set(map(type, chunk)) <= _SCALARS:
                yield [_to_json(chunk)[1:-1]]
            else:
                yield from map(_write, chunk)
    elif isinstance(items, torch.Tensor):
        rows = _SLICE_VALUES // items[0].numel()
        for start in range(0, len(items), rows or 1):
            yield (
                [_to_json(items[start : start + rows].tolist())[1:-1]]
                if rows
                else _write(items[start])
            )
    else:
        while chunk := list(itertools.islice(items, _SLICE_ITEMS)):
            yield [_to_json(chunk)[1:-1]]


class _JsonResponse(fastapi.Response):
    """A JSON response. A body of several blocks is sent chunked, and is never whole in memory."""

    def __init__(self, value: object, status: int) -> None:
        super().__init__(status_code=status)
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        blocks = write_json(self._value)
        first = next(blocks)
        headers = [(b"content-type", b"application/json")]
        if len(first) < BLOCK_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        if self.status_code in (429, 503):
            headers.append((b"retry-after", b"1"))
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        for block in itertools.chain([first], blocks):
            has_more = len(block) >= BLOCK_BYTES
            await send({"type": "http.response.body", "body": block, "more_body": has_more})


def respond(value: object, status: int = 200) -> fastapi.Response:
    return _JsonResponse(value, status)


def respond_to_error(error: ApiError, scope: Scope) -> fastapi.Response:
    return respond(_describe_error(error, scope), error.status)


def _describe_error(error: ApiError, scope: Scope) -> dict[str, Any]:
    """OpenAI's clients read `error`, and Anthropic's read `type` too."""
    return {"type": "error", "error": error.describe(for_anthropic="/v1/messages" in scope["path"])}


class EventStream(fastapi.Response):
    """A response of server-sent events, written one batch of events at a time.

    The headers are sent with the first batch, so an error before that gets its own HTTP status. A
    batch is serialised without yielding to the event loop, so it must be small.
    """

    def __init__(
        self, batches: AsyncGenerator[list[dict[str, Any]], None], *, names_events: bool = False
    ) -> None:
        """With `names_events`, each event is named after its `type`, and no [DONE] follows."""
        super().__init__()
        self._batches, self._names_events = batches, names_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, *, is_last: bool = False) -> None:
            body = text.encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        async with contextlib.aclosing(self._batches) as batches:
            first = await anext(batches)
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write(self._format(first))
            try:
                async for batch in batches:
                    await write(self._format(batch))
            except ApiError as error:
                await write(self._format([_describe_error(error, scope)]), is_last=True)
            else:
                await write("" if self._names_events else "data: [DONE]\n\n", is_last=True)

    def _format(self, events: list[dict[str, Any]]) -> str:
        return "".join(
            (f"event: {event['type']}\n" if self._names_events else "")
            + f"data: {_to_json(event)}\n\n"
            for event in events
        )
