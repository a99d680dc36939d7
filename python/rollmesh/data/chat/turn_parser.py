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
    CallReader,
    ToolCall,
    find_json_end,
    load_arguments,
    read_call,
)
from rollmesh.data.chat.messages import Message, name_tool
from rollmesh.data.chat.turn_formats import JSON_IN_TAGS, TurnFormat, find_turn_format

# White space in a pattern is bounded, since a partial match is searched again for each piece.
_SPACE = r"\s{0,64}"
_BARE_CALL = rf'(?:\[{_SPACE})?\{{{_SPACE}"(?:name|type|arguments|parameters)"{_SPACE}:'
# The next two limits keep the time linear in a turn's length. transformers searches all the text
# that it holds after each marker.
_SLICE_CHARACTERS = 512
# An open call is read from its start, and so only once it has grown by this share.
_GROWTH_BETWEEN_READS = 1 / 64
# transformers loses the events of a text that it raises for, so each marker starts a new piece.
_PIECE = re.compile(rf".[^<\[\n]{{0,{_SLICE_CHARACTERS}}}", re.DOTALL)
_TEMPLATE_ERRORS = (KeyError, RecursionError, ValueError)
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
                {"type": "function", "function": {"name": name, "arguments": load_arguments(text)}}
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
        known = find_turn_format(chat_template)
        self.format = known or JSON_IN_TAGS
        # A known format is preferred, since its arguments can be streamed and enforced.
        self.own_template = None if known else response_template
        self.has_reasoning = any(each.strip() in chat_template for each in self.format.reasoning)
        described = self.own_template or dataclasses.asdict(self.format) | {"signs": ()}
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
        dropped, and those of a tool that is not among `tools` stay text by default. Without
        `takes_bare_calls`, a call must begin exactly as a grammar would make it."""
        self.turn = Turn()
        self._syntax, self._max_calls = syntax, max_calls
        self._tools: list[Any] = list(tools)
        self._names = None if takes_unknown_tools else set(map(name_tool, tools))
        self._reader = CallReader(syntax.format, tools)
        self._takes_bare_calls = takes_bare_calls
        self._deltas: list[TurnDelta] = []
        self._space = ""  # trailing white space, which waits for more words of its kind
        self._follows_marker = False  # if so, leading white space is dropped
        self._field = self._body = ""  # the field and the text of the call that is open
        self._read_length = 0  # of that text, when it was last read
        self._streamed: list[ToolCall] = []  # what has been delivered of that call
        self._earlier_calls = 0  # before that one, with those that were dropped
        self._is_broken = False  # the tokenizer's own template has failed to parse the turn
        if not syntax.own_template:
            prompt = syntax.format.reasoning[0] if syntax.is_in_reasoning(prompt) else ""
        try:
            self._open_parser(prompt, at_start=True)
        except _TEMPLATE_ERRORS:
            self._is_broken = True

    def feed(self, text: str, *, is_last: bool) -> list[TurnDelta]:
        """Takes the turn's next text, and returns the pieces that are now certain."""
        if self._syntax.own_template:
            self._feed_own_template(text, is_last)
        else:
            self._feed_format(text, is_last)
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
            bare_pattern=self._choose_bare_pattern(),
        )
        self._parser = ResponseParser(template, prefix=prefix, tools=self._tools)

    def _choose_bare_pattern(self) -> str | None:
        turn_format = self._syntax.format
        if not turn_format.has_bare_calls:
            return None
        if self._takes_bare_calls:
            return _BARE_CALL
        return None if turn_format.open_pattern else re.escape(turn_format.layout.opening)

    def _feed_format(self, text: str, is_last: bool) -> None:
        slices = _slice_backwards(text)
        while slices:
            piece = slices.pop()
            has_ended = is_last and not slices
            for event in self._parser.feed(piece):
                self._handle_event(event, self._syntax.format.close_marker)
            for event in self._parser.finalize()[1] if has_ended else ():
                self._handle_event(event, "")
            is_due = len(self._body) >= self._read_length * (1 + _GROWTH_BETWEEN_READS)
            if not self._field or not (is_due or has_ended) or (slices and self._field == "call"):
                continue
            self._read_length = len(self._body)
            if self._field == "bare_call" and (rest := self._end_bare_call(has_ended)) is not None:
                # No marker closes a bare call, so a new parser must read what follows it.
                self._open_parser("", at_start=False)
                slices += _slice_backwards(rest)
            elif not is_last and not slices:
                self._deliver(self._reader.read_beginning(self._body))

    def _handle_event(self, event: dict[str, Any], closing: str) -> None:
        """`closing` is the marker that has closed a call, if the event ends one."""
        field = event["field"]
        if field not in ("call", "bare_call"):
            self._handle_prose(event)
        elif event["type"] == "region_open":
            self._field = field
        elif event["type"] == "region_chunk":
            self._body += event["text"]
        elif field == "call":
            self._end_call(self._body, event["value"], closing)

    def _end_bare_call(self, has_ended: bool) -> str | None:
        """Returns the text after the open bare call, or None if that may go on."""
        body = self._body
        if (end := find_json_end(body)) is None and not has_ended:
            return None
        end = end or len(body)
        self._end_call(body[:end])
        return body[end:]

    def _feed_own_template(self, text: str, is_last: bool) -> None:
        for piece in [*_PIECE.findall(text), *[""] * is_last]:
            events = []
            try:
                if not self._is_broken:
                    events = self._parser.feed(piece) if piece else self._parser.finalize()[1]
            except _TEMPLATE_ERRORS:
                self._is_broken = True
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
        if self._follows_marker or (kind == "reasoning" and not self.turn.reasoning):
            text = text.lstrip()
        if words := text.rstrip():
            self._emit(kind, self._space + words)
            self._space, self._follows_marker = "", False
        self._space += text[len(words) :]

    def _end_call(self, body: str, opening: str = "", closing: str = "") -> None:
        calls = self._reader.read(body, is_bare=not opening, is_closed=bool(closing))
        if not calls and self._streamed:
            calls = self._reader.read_beginning(body)
        self._settle(calls, opening + body + closing)

    def _settle(self, calls: list[ToolCall], written: str) -> None:
        """Delivers the rest of the open call, or `written` as text if it is no call."""
        if self._streamed or all(map(self._is_known, calls)):
            self._deliver(calls)
        if not self._streamed:
            self._add_prose("text", written)
        self._earlier_calls += len(self._streamed)
        self._field, self._body, self._read_length, self._streamed = "", "", 0, []

    def _is_known(self, call: ToolCall) -> bool:
        return self._names is None or call.name in self._names

    def _deliver(self, calls: list[ToolCall]) -> None:
        for at, call in enumerate(filter(self._is_known, calls)):
            is_kept = self._max_calls is None or self._earlier_calls + at < self._max_calls
            if at == len(self._streamed):
                self._space, self._follows_marker = self._space if self.turn.text else "", True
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


def _slice_backwards(text: str) -> list[str]:
    """Returns at least one slice, with the text's first at the end."""
    starts = range(0, len(text) or 1, _SLICE_CHARACTERS)
    return [text[start : start + _SLICE_CHARACTERS] for start in reversed(starts)]


def _make_template(
    turn_format: TurnFormat, *, has_reasoning: bool, has_calls: bool, bare_pattern: str | None
) -> dict[str, Any]:
    """Returns a response template that leaves each part of a turn as it was written."""
    headers = turn_format.header_pattern
    fields: dict[str, Any] = {"content": _TEXT | ({"close_pattern": headers} if headers else {})}
    if has_reasoning:
        opening, closing = turn_format.reasoning
        # Without headers, the reasoning can only begin the turn. A later marker is prose.
        start = "" if headers else rf"\A{_SPACE}"
        fields["reasoning_content"] = _TEXT | {
            "open_pattern": start + re.escape(opening),
            "close": closing,
        }
    if has_calls and turn_format.open_pattern:
        fields["call"] = _TEXT | {
            "open_pattern": f"(?P<opening>{turn_format.open_pattern})",
            "transform": "{opening}",
        }
        # Unlike a pattern, a literal is matched as soon as it has arrived.
        marker, following = turn_format.close_marker, f"(?={turn_format.open_pattern})"
        fields["call"] |= {"close": marker} if marker else {"close_pattern": following}
    if has_calls and bare_pattern:
        fields["bare_call"] = _TEXT | {"open_pattern": f"(?={bare_pattern})"}
    # A response template needs an anchor, and this one never matches.
    return {"start_anchor_pattern": "(?!)", "fields": fields}
