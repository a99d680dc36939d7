"""Splits an assistant's turn into reasoning, text and tool calls, for training and for serving.

transformers' `ResponseParser` finds the parts, by a response template that is made from the turn's
format or that comes with the tokenizer.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rollmesh.data.chat.call_reader import (
    NO_ANCHOR,
    CallReader,
    ToolCall,
    find_json_end,
    read_call,
)
from rollmesh.data.chat.messages import Message, name_tool
from rollmesh.data.chat.turn_formats import JSON_IN_TAGS, TurnFormat, find_turn_format

_BARE_CALL = r'(?=(?:\[\s*)?\{\s*"(?:name|type|arguments|parameters)"\s*:)'
# Text that only begins like a bare call is searched again, which this limit keeps linear in time.
_MOST_FALSE_STARTS = 64
_TEXT = {"content": "text", "content_args": {"strip": False}}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TurnDelta(NamedTuple):
    """A piece of a turn. A `call` has a tool's name, and the `arguments` after it are its JSON."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


@dataclasses.dataclass
class Turn:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)

    def add(self, delta: TurnDelta) -> None:
        match delta.kind:
            case "text":
                self.text += delta.text
            case "reasoning":
                self.reasoning += delta.text
            case "call":
                self.calls.append(ToolCall(delta.text, ""))
            case "arguments":
                name, arguments = self.calls[-1]
                self.calls[-1] = ToolCall(name, arguments + delta.text)

    def as_message(self) -> Message:
        """Returns the turn as TRL gives it to a reward. It must not have been streamed."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": json.loads(text)}}
                for name, text in self.calls
            ]
        return message


class TurnSyntax:
    """How one model writes its turns."""

    def __init__(
        self,
        chat_template: str,
        response_template: dict[str, Any] | None,
        special_tokens: dict[int, str],
    ) -> None:
        self.format = find_turn_format(chat_template)
        # A known format is preferred, since its arguments can be streamed and enforced.
        self.own_template = response_template if self.format is JSON_IN_TAGS else None
        self.has_reasoning = any(each.strip() in chat_template for each in self.format.reasoning)
        # Whether the format's layout is how the model writes its calls.
        self.knows_layout = not self.own_template or self.format.layout.opening in chat_template
        described = self.own_template or dataclasses.asdict(self.format)
        written = json.dumps(described, ensure_ascii=False).replace("\\", "")
        # The special tokens that a turn's text must keep for the parser.
        self.markers = frozenset(id_ for id_, text in special_tokens.items() if text in written)

    def is_in_reasoning(self, prompt: str) -> bool:
        """Whether the chat template has opened the reasoning of the turn that follows `prompt`."""
        return prompt.rstrip().endswith(self.format.reasoning[0].strip())

    def needs_parser(self, *, has_tools: bool) -> bool:
        return has_tools or self.has_reasoning or bool(self.own_template)


class TurnParser:
    """Parses one turn, whose text must keep the syntax's `markers`.

    What looks like a call but is malformed stays text, unless a stream has begun to deliver it.
    """

    def __init__(
        self,
        syntax: TurnSyntax,
        prompt: str,
        tools: Sequence[dict[str, Any]],
        *,
        takes_unknown_tools: bool = False,
        takes_bare_calls: bool = True,
        max_calls: int | None = None,
    ) -> None:
        """`prompt` is the text before the turn, or the end of that. Calls past `max_calls` are
        dropped, and those of a tool that is not among `tools` stay text by default."""
        self.turn = Turn()
        self._syntax, self._max_calls = syntax, max_calls
        self._tools: list[Any] = list(tools)
        self._names = None if takes_unknown_tools else set(map(name_tool, tools))
        self._reader = CallReader(syntax.format, tools)
        self._takes_bare_calls = takes_bare_calls or not syntax.format.open_pattern
        self._false_starts = 0
        self._deltas: list[TurnDelta] = []
        self._space = ""  # trailing white space, which is dropped if another part follows
        self._follows_marker = False  # if so, leading white space is dropped
        self._field = self._body = ""  # the field and the text of the call that is open
        self._streamed: list[ToolCall] = []  # what has been delivered of that call
        self._is_broken = False  # the tokenizer's own template has failed to parse the turn
        if not syntax.own_template:
            prompt = syntax.format.reasoning[0] if syntax.is_in_reasoning(prompt) else ""
        self._open_parser(prompt, at_start=True)

    def feed(self, text: str, *, is_last: bool) -> list[TurnDelta]:
        """Takes the turn's next text, and returns the pieces that are now certain."""
        if self._syntax.own_template:
            self._feed_own_template(text, is_last)
        else:
            while text := self._feed_format(text, is_last):
                self._open_parser("", at_start=False)
        if is_last and self._space and not self._follows_marker:
            self._emit("text", self._space)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _open_parser(self, prefix: str, *, at_start: bool) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        template = self._syntax.own_template or _make_template(
            self._syntax.format,
            has_reasoning=at_start,
            has_calls=bool(self._tools),
            has_bare_calls=self._takes_bare_calls and self._false_starts < _MOST_FALSE_STARTS,
        )
        self._parser = ResponseParser(template, prefix=prefix, tools=self._tools)

    def _run_parser(self, text: str, is_last: bool) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = self._parser.feed(text)
        return events + self._parser.finalize()[1] if is_last else events

    def _feed_format(self, text: str, is_last: bool) -> str:
        """Returns any text that follows a bare call, which a new parser must read."""
        for event in self._run_parser(text, is_last):
            field = event["field"]
            if field not in ("call", "bare_call"):
                self._handle_prose(event)
            elif event["type"] == "region_open":
                self._field, self._body = field, ""
            elif event["type"] == "region_chunk":
                self._body += event["text"]
            elif field == "call":
                marks = event["value"]
                self._end_call(self._body, marks["opening"] + self._body + marks["closing"])
        if self._field == "bare_call":
            body, end = self._body, find_json_end(self._body)
            if end or is_last:
                self._false_starts += not end
                end = end or body.index("{") + 1
                self._end_call(body[:end], body[:end])
                return body[end:]
        if self._field:
            self._deliver(self._reader.read_beginning(self._body))
        return ""

    def _feed_own_template(self, text: str, is_last: bool) -> None:
        events = []
        # One line at a time, since an error loses the events of the text that it is raised for.
        for piece in [*text.splitlines(keepends=True), *[""] * is_last]:
            try:
                events = [] if self._is_broken else self._run_parser(piece, is_last and not piece)
            except (KeyError, RecursionError, ValueError):
                events, self._is_broken = [], True
            if self._is_broken:
                self._add_prose("text", self._body + piece)
                self._body = ""
            for event in events:
                self._handle_own_event(event)

    def _handle_own_event(self, event: dict[str, Any]) -> None:
        if event["field"] != "tool_calls":
            self._handle_prose(event)
        elif event["type"] == "region_chunk":
            self._body += event["text"]
        elif event["type"] == "region_close":
            value = event["value"]
            calls = list(map(read_call, value if isinstance(value, list) else [value]))
            self._settle([] if None in calls else list(filter(None, calls)), self._body)

    def _handle_prose(self, event: dict[str, Any]) -> None:
        is_reasoning = event["field"] in _REASONING_FIELDS
        if event["type"] == "region_chunk":
            self._add_prose("reasoning" if is_reasoning else "text", event["text"])
        elif is_reasoning:
            self._space, self._follows_marker = "", True

    def _add_prose(self, kind: Literal["reasoning", "text"], text: str) -> None:
        text = self._space + text
        if self._follows_marker or (kind == "reasoning" and not self.turn.reasoning):
            text = text.lstrip()
        words = text.rstrip()
        self._space = text[len(words) :]
        if words:
            self._follows_marker = False
            self._emit(kind, words)

    def _end_call(self, body: str, written: str) -> None:
        calls = self._reader.read(body, is_bare=self._field == "bare_call")
        if not calls and self._streamed:
            calls = self._reader.read_beginning(body)
        self._settle(calls, written)

    def _settle(self, calls: list[ToolCall], written: str) -> None:
        """Delivers the rest of the open call, or `written` as text if it is no call."""
        if self._streamed or all(map(self._is_known, calls)):
            self._deliver(calls)
        if not self._streamed:
            self._add_prose("text", written)
        self._field, self._body, self._streamed = "", "", []

    def _is_known(self, call: ToolCall) -> bool:
        return self._names is None or call.name in self._names

    def _deliver(self, calls: list[ToolCall]) -> None:
        earlier = len(self.turn.calls) - len(self._streamed)
        for at, call in enumerate(filter(self._is_known, calls)):
            is_kept = self._max_calls is None or earlier + at < self._max_calls
            if at == len(self._streamed):
                self._space, self._follows_marker = "", True
                self._streamed.append(ToolCall(call.name, ""))
                if is_kept:
                    self._emit("call", call.name)
            sent = self._streamed[at].arguments
            if call.arguments != sent and call.arguments.startswith(sent):
                self._streamed[at] = call
                if is_kept:
                    self._emit("arguments", call.arguments[len(sent) :])

    def _emit(self, kind: Literal["reasoning", "text", "call", "arguments"], text: str) -> None:
        self._deltas.append(TurnDelta(kind, text))
        self.turn.add(self._deltas[-1])


def _make_template(
    turn_format: TurnFormat, *, has_reasoning: bool, has_calls: bool, has_bare_calls: bool
) -> dict[str, Any]:
    """Returns a response template that leaves each part of a turn as it was written."""
    headers = turn_format.header_pattern
    fields: dict[str, Any] = {"content": _TEXT | ({"close_pattern": headers} if headers else {})}
    if has_reasoning:
        opening, closing = turn_format.reasoning
        # Without headers, the reasoning can only begin the turn. A later marker is prose.
        start = "" if headers else r"\A\s*"
        fields["reasoning_content"] = _TEXT | {
            "open_pattern": start + re.escape(opening),
            "close": closing,
        }
    if has_calls and turn_format.open_pattern:
        fields["call"] = _TEXT | {
            "open_pattern": f"(?P<opening>{turn_format.open_pattern})",
            "transform": {"opening": "{opening}", "closing": ""},
        }
        if turn_format.close_pattern:
            fields["call"] |= {
                "close_pattern": rf"(?P<closing>{turn_format.close_pattern}|\Z)",
                "transform": {"opening": "{opening}", "closing": "{closing}"},
            }
    if has_calls and has_bare_calls and turn_format.has_bare_calls:
        fields["bare_call"] = _TEXT | {"open_pattern": _BARE_CALL}
    return NO_ANCHOR | {"fields": fields}
