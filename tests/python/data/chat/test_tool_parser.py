"""Finding tool calls and reasoning in an assistant's text."""

import json

import pytest

from rollmesh.data.chat.tool_parser import find_tool_calls, parse_turn


def test_tool_calls_are_found_in_each_familys_format():
    call = json.dumps({"name": "f", "arguments": {"name": "x", "arguments": {}}})
    expected = [("f", {"name": "x", "arguments": {}})]
    for text in (
        f"<tool_call>\n{call}\n</tool_call>",
        call.replace("arguments", "parameters", 1),
        f"[{call}]",
        f'<think>{call}</think>{{"name": 1 {call}',
    ):
        assert list(find_tool_calls(text)) == expected
    assert list(find_tool_calls('{"name": "a"} <tool_call>{"name": "f"}</tool_call>')) == [
        ("f", {})
    ]


@pytest.mark.parametrize(
    ("text", "content", "reasoning", "calls"),
    [
        ("Use {braces}. ", "Use {braces}. ", None, 0),
        ("So:\n<tool_call>\n@\n</tool_call>\n<tool_call>\n@\n</tool_call>", "So:", None, 2),
        ("<think>\nhm\n</think>\n\n<tool_call>\n@\n</tool_call>", "", "hm", 1),
        ("<think>\nhm", "", "hm", 0),
        ("hm</think>7", "7", "hm", 0),
        ("[TOOL_CALLS] [@, @]", "", None, 2),
        ('<tool_call>{"name": </tool_call>', '<tool_call>{"name": </tool_call>', None, 0),
    ],
)
def test_a_turn_is_split_into_content_reasoning_and_tool_calls(text, content, reasoning, calls):
    function = {"name": "f", "arguments": {"a": 1}}
    message = parse_turn(text.replace("@", json.dumps(function)))
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)
    assert message.get("tool_calls", []) == [{"type": "function", "function": function}] * calls
