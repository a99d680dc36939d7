"""Extracts tool calls from a model's streamed text, and returns them in OpenAI's format."""

import json
import re
import uuid
from typing import Any

from rollmesh.data.chat.tool_parser import find_tool_calls
from rollmesh.serving.openai.protocol import ChatCompletionRequest

_POSSIBLE_CALL_START = re.compile(r"[<{\[`]")
_CALL_START = re.compile(r"<tool_call>|\[TOOL_CALLS\]|(```\w*\s*)?(\[\s*)?\{")


class StreamingToolParser:
    """Holds back a choice's text from where a tool call could begin, until the choice ends."""

    def __init__(self, body: ChatCompletionRequest) -> None:
        self._names = {tool.function.name for tool in body.tools if body.tool_choice == "auto"}
        self._max_calls = None if body.parallel_tool_calls else 1
        self._held = ""

    def parse(self, text: str, *, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """Takes the choice's next text, and returns the text to send now and the tool calls.

        Tool calls are returned only when `is_last` is true.
        """
        if not self._names:
            return text, []
        text = self._held + text
        if not is_last:
            match = _POSSIBLE_CALL_START.search(text)
            safe = match.start() if match else len(text)
            self._held = text[safe:]
            return text[:safe], []
        calls = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for name, arguments in find_tool_calls(text)
            if name in self._names
        ][: self._max_calls]
        start = _CALL_START.search(text, text.rfind("</think>") + 1)
        return text[: start.start()] if calls and start else text, calls
