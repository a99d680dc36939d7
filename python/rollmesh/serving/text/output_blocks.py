"""Answers with a list of blocks, as OpenAI's responses and Anthropic's messages do.

A block is a run of reasoning, a run of text, or a tool call. A stream has events for its start, its
pieces and its end.
"""

import abc
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import fastapi

from rollmesh.data.chat.turn_parser import TurnDelta
from rollmesh.serving.errors import renaming_fields
from rollmesh.serving.responses import EventStream, respond
from rollmesh.serving.text.chat import ChatExchange
from rollmesh.serving.text.detokenizer import ChoiceDelta
from rollmesh.serving.text.protocol import ChatCompletionRequest
from rollmesh.serving.text.session import Session

Event = dict[str, Any]


@dataclasses.dataclass
class Block:
    index: int
    kind: str  # reasoning, text or call
    text: str = ""  # so far, and for a call the JSON of its arguments
    name: str = ""
    call_id: str = ""
    is_last: bool = False  # set when the answer ends


class BlockExchange(ChatExchange):
    _field_names: ClassVar[Mapping[str, str]]  # this route's own names for the fields of a chat

    def __init__(self, session: Session, translate: Callable[[], ChatCompletionRequest]) -> None:
        with renaming_fields(self._field_names):
            super().__init__(session, translate())
        self._blocks: list[Block] = []

    def prepare(self) -> None:
        with renaming_fields(self._field_names):
            super().prepare()

    async def respond(self) -> fastapi.Response:
        if self.chat.stream:
            return EventStream(self._stream(), names_events=True)
        (whole,) = await self.generation.collect()
        list(self._add(whole))
        return respond(self._finish())

    @abc.abstractmethod
    def _open_stream(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _start_block(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _extend_block(self, block: Block, text: str) -> Event: ...

    @abc.abstractmethod
    def _end_block(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _finish(self) -> dict[str, Any]:
        """Returns the whole answer. It is called once, after the last block has ended."""

    @abc.abstractmethod
    def _close_stream(self, answer: dict[str, Any]) -> Iterable[Event]: ...

    async def _stream(self) -> AsyncGenerator[list[Event], None]:
        events = list(self._open_stream())
        async with contextlib.aclosing(self.generation.deltas()) as batches:
            async for ((_, delta),) in batches:
                events += self._add(delta)
                if delta.finish:
                    events += self._close_stream(self._finish())
                yield events
                events = []

    def _add(self, delta: ChoiceDelta) -> Iterator[Event]:
        blocks, is_last = self._blocks, bool(delta.finish)
        # An empty answer gets an empty block, so that a client can send it back as a turn.
        for kind, text in delta.parts or [TurnDelta("text", "")] * (is_last and not blocks):
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                yield from self._end_block(blocks[-1]) if blocks else ()
                block = Block(len(blocks), kind)
                if kind == "call":
                    number = sum(each.kind == "call" for each in blocks)
                    block.name, block.call_id = text, self.generation.choices[0].name_call(number)
                blocks.append(block)
                yield from self._start_block(block)
            if kind != "call":
                blocks[-1].text += text
                yield self._extend_block(blocks[-1], text)
        if is_last:
            blocks[-1].is_last = True
            yield from self._end_block(blocks[-1])
