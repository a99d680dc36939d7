"""Reasoning and tool calls in chat completions."""

import json
import re

import openai
import pytest

from client_agents import ADD, TOOLS, reply_to
from thinkers import THOUGHTS

QUESTION = {"role": "user", "content": "2"}
ASK = {"model": "m", "messages": [QUESTION], "tools": TOOLS, "temperature": 0, "seed": 0}
PAINT = {
    "name": "paint",
    "parameters": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}},
        "required": ["colour"],
        "additionalProperties": False,
    },
}


def chat(server, **fields):
    return server.client.chat.completions.create(**ASK | fields)


def list_calls(message):
    calls = [call.function for call in message.tool_calls or ()]
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_a_turn_has_reasoning_and_a_call_that_can_be_answered(thinking):
    (choice,) = chat(thinking).choices
    message = choice.message
    assert message.reasoning_content in THOUGHTS
    assert (message.content, choice.finish_reason) == ("", "tool_calls")
    assert list_calls(message) == [("add", {"a": 2})]
    (last,) = chat(thinking, messages=[QUESTION, message, reply_to(message.tool_calls[0])]).choices
    assert last.message.content in ("a", "the")
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)


def test_call_ids_differ_and_have_the_nine_characters_that_mistrals_template_wants(thinking):
    choices = [choice for seed in (1, 2) for choice in chat(thinking, n=3, seed=seed).choices]
    ids = {choice.message.tool_calls[0].id for choice in choices}
    assert len(ids) == 6
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)


def test_a_stream_adds_up_to_the_whole_turn(thinking):
    with thinking.client.chat.completions.stream(**ASK, n=2) as stream:
        streamed = stream.get_final_completion().choices
    for found, expected in zip(streamed, chat(thinking, n=2).choices, strict=True):
        assert found.finish_reason == "tool_calls"
        assert found.message.reasoning_content == expected.message.reasoning_content
        assert list_calls(found.message) == list_calls(expected.message)
        assert found.message.tool_calls[0].id == expected.message.tool_calls[0].id


def test_prose_with_a_brace_streams_whole_in_a_chat_with_tools(thinking):
    text = "a {x} or [7" + " 7x" * 50  # more than the 64 tokens that a chunk may have
    body = {"structured_outputs": {"choice": [text]}}
    message = chat(thinking).choices[0].message
    answered = [QUESTION, message, reply_to(message.tool_calls[0])]
    opening = thinking.complete("<tool_call>", max_tokens=1).choices[0].prompt_token_ids[-1]
    chunks = chat(
        thinking, messages=answered, extra_body=body, logit_bias={opening: -100}, stream=True
    )
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(pieces) == text
    assert "".join(pieces[:-1]).startswith("a {x} or [7")


def test_long_arguments_arrive_before_the_turn_ends(thinking):
    # A chunk has at most 64 tokens, so these arguments need several however fast they are sampled.
    text = "x7" * 70
    parameters = {"type": "object", "properties": {"a": {"const": text}}, "required": ["a"]}
    function = ADD | {"parameters": parameters | {"additionalProperties": False}, "strict": True}
    chunks = chat(thinking, tools=[{"type": "function", "function": function}], stream=True)
    *deltas, last = (chunk.choices[0].delta for chunk in chunks)
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) in THOUGHTS
    first, *rest = calls = [call for delta in (*deltas, last) for call in delta.tool_calls or ()]
    assert first.function.name == "add"
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    assert json.loads("".join(call.function.arguments for call in calls)) == {"a": text}


def test_reasoning_that_is_cut_off_is_not_content(thinking):
    (choice,) = chat(thinking, max_tokens=3).choices
    assert (choice.finish_reason, choice.message.content) == ("length", "")
    assert choice.message.reasoning_content
    assert any(each.startswith(choice.message.reasoning_content) for each in THOUGHTS)


def test_tool_choice_is_enforced_where_the_model_would_answer_or_call_another_tool(thinking):
    message = chat(thinking).choices[0].message
    answered = [QUESTION, message, reply_to(message.tool_calls[0])]
    paint = {"type": "function", "function": PAINT}
    for fields in (
        {"messages": answered, "tools": [paint], "tool_choice": "required"},
        {"tools": [*TOOLS, paint], "tool_choice": paint | {"function": {"name": "paint"}}},
        {"tools": [paint | {"function": PAINT | {"strict": True}}]},
    ):
        (choice,) = chat(thinking, parallel_tool_calls=False, **fields).choices
        assert choice.finish_reason == "tool_calls"
        assert list_calls(choice.message) in [[("paint", {"colour": c})] for c in ("red", "green")]
    assert not chat(thinking, tool_choice="none", max_tokens=40).choices[0].message.tool_calls


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}},
    ],
)
def test_a_choice_of_a_missing_tool_is_refused(thinking, fields):
    with pytest.raises(openai.BadRequestError, match="`tools` lacks") as caught:
        chat(thinking, **fields)
    assert caught.value.param == "tool_choice"
