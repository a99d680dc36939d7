"""Tool calls, between OpenAI's form and a model's text."""

import json
import re
import uuid
from typing import Any

from rollmesh.data.chat.tool_parser import find_tool_calls
from rollmesh.serving.openai.protocol import ChatCompletionRequest

_DOUBT = re.compile(r"[<{\[`]")
_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]|(```\w*\s*)?(\[\s*)?\{")


class StreamingToolParser:
    """Holds a choice's text back from where a call could begin, until it has ended."""

    def __init__(self, body: ChatCompletionRequest) -> None:
        self._names = {tool.function.name for tool in body.tools if body.tool_choice == "auto"}
        self._most = None if body.parallel_tool_calls else 1
        self._held = ""

    def read(self, text: str, *, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        if not self._names:
            return text, []
        text = self._held + text
        if not is_last:
            doubt = _DOUBT.search(text)
            shown = doubt.start() if doubt else len(text)
            self._held = text[shown:]
            return text[:shown], []
        calls = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for name, arguments in find_tool_calls(text)
            if name in self._names
        ][: self._most]
        start = _CALL.search(text, text.rfind("</think>") + 1)
        return text[: start.start()] if calls and start else text, calls
