"""Answers `/v1/responses`."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from rollmesh.serving.text.detokenizer import ChoiceDelta
from rollmesh.serving.text.output_blocks import Block, BlockExchange, Event
from rollmesh.serving.text.responses_protocol import ResponsesRequest
from rollmesh.serving.text.session import Session

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONTENT_TYPES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ECHOED = {
    "instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice",
    "parallel_tool_calls", "text", "store", "truncation", "metadata",
}  # fmt: skip


class ResponseExchange(BlockExchange):
    _id_prefix = "resp_"
    _field_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, session: Session, body: ResponsesRequest) -> None:
        previous = body.previous_response_id
        earlier = session.responses.find(session.identity, previous) if previous else []
        self._conversation = earlier + body.read_input()
        super().__init__(session, lambda: body.as_chat(self._conversation))
        self._body = body
        self._numbers = itertools.count()
        self._written = ""  # the answer before it is parsed
        self._offsets: list[int] = []  # where each token begins in that

    def _add(self, delta: ChoiceDelta) -> Iterator[Event]:
        self._written += delta.text
        self._offsets += (token.offset for token in delta.tokens)
        return super()._add(delta)

    def _open_stream(self) -> Iterator[Event]:
        response = self._describe("in_progress")
        yield self._make_event("created", response=response)
        yield self._make_event("in_progress", response=response)

    def _start_block(self, block: Block) -> Iterator[Event]:
        item = self._format_item(block, is_done=False)
        yield self._make_event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = _format_part(block)
            yield self._make_event("content_part.added", **self._locate(block), part=part)

    def _extend_block(self, block: Block, text: str) -> Event:
        name = f"{_CONTENT_TYPES[block.kind]}.delta"
        return self._make_event(name, **self._locate(block), **_list_logprobs(block), delta=text)

    def _end_block(self, block: Block) -> Iterator[Event]:
        name, place = f"{_CONTENT_TYPES[block.kind]}.done", self._locate(block)
        if block.kind == "call":
            yield self._make_event(name, **place, name=block.name, arguments=block.text)
        else:
            yield self._make_event(name, **place, **_list_logprobs(block), text=block.text)
            yield self._make_event("content_part.done", **place, part=_format_part(block))
        item = self._format_item(block, is_done=True)
        yield self._make_event("output_item.done", output_index=block.index, item=item)

    def _finish(self) -> dict[str, Any]:
        generation, session = self.generation, self._session
        (choice,) = generation.choices
        if self._body.store:
            conversation = [*self._conversation, choice.as_message()]
            session.responses.add(session.identity, generation.id, conversation)
        is_cut_off = choice.finish_reason == "length"
        return self._describe("incomplete" if is_cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._format_item(block, is_done=True) for block in self._blocks],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": generation.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": generation.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
                "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            },
        }

    def _count_reasoning_tokens(self) -> int:
        """Counts the tokens up to the last character of the reasoning, which begins a turn."""
        reasoning = self.generation.choices[0].turn.reasoning
        return bisect.bisect_left(self._offsets, self._written.find(reasoning) + len(reasoning))

    def _close_stream(self, answer: dict[str, Any]) -> Iterator[Event]:
        yield self._make_event(answer["status"], response=answer)

    def _describe(self, status: str) -> dict[str, Any]:
        generation = self.generation
        return self._body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": generation.id,
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": status,
            "temperature": generation.body.temperature,
            "top_p": generation.body.top_p,
            "output": [],
            "error": None,
        }

    def _make_event(self, kind: str, /, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _name_item(self, block: Block) -> str:
        number = self.generation.id.removeprefix(self._id_prefix)
        return f"{_ID_PREFIXES[block.kind]}_{number}{block.index}"

    def _locate(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._name_item(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _format_item(self, block: Block, *, is_done: bool) -> dict[str, Any]:
        (choice,) = self.generation.choices
        is_cut_off = choice.finish_reason == "length" and block.is_last
        status = ("incomplete" if is_cut_off else "completed") if is_done else "in_progress"
        item = {"id": self._name_item(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_format_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}


def _format_part(block: Block) -> dict[str, Any]:
    part = {"type": _CONTENT_TYPES[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part


def _list_logprobs(block: Block) -> dict[str, Any]:
    """Returns the field that events about text must have, though it stays empty."""
    return {"logprobs": []} if block.kind == "text" else {}
