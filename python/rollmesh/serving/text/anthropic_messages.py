"""Answers `/v1/messages`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from rollmesh.data.chat.call_reader import load_arguments
from rollmesh.serving.text.anthropic_protocol import MessagesRequest
from rollmesh.serving.text.output_blocks import Block, BlockExchange, Event
from rollmesh.serving.text.session import Session

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageExchange(BlockExchange):
    _id_prefix = "msg_"
    _field_names: ClassVar[Mapping[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    def __init__(self, session: Session, body: MessagesRequest) -> None:
        super().__init__(session, body.as_chat)

    def _open_stream(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._describe()}

    def _start_block(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _format(block)}

    def _extend_block(self, block: Block, text: str) -> Event:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _end_block(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_stop", "index": block.index}

    def _finish(self) -> dict[str, Any]:
        (choice,) = self.generation.choices
        stop = choice.detokenizer.matched_stop
        return self._describe() | {
            "content": list(map(_format, self._blocks)),
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[choice.finish_reason or ""],
            "stop_sequence": stop,
        }

    def _close_stream(self, answer: dict[str, Any]) -> Iterator[Event]:
        delta = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": answer["usage"]}
        yield {"type": "message_stop"}

    def _describe(self) -> dict[str, Any]:
        generation = self.generation
        return {
            "id": generation.id,
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": generation.prompt_tokens - generation.cached_tokens,
                "cache_read_input_tokens": generation.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": generation.completion_tokens,
            },
        }


def _format(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        arguments = load_arguments(block.text) or {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
