"""`/v1/messages`, through Anthropic's client."""

import json

import anthropic
import httpx
import pytest
from anthropic.types import ErrorResponse, Message

from client_agents import ADD
from servers import KEY
from thinkers import THOUGHTS

QUESTION = {"role": "user", "content": "2"}
TOOL = {"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]}
PROMPT = {"model": "m", "messages": [QUESTION], "tools": [TOOL]}
ASK = PROMPT | {"max_tokens": 100, "extra_body": {"temperature": 0, "seed": 0}}


@pytest.fixture(scope="module")
def client(thinking):
    with anthropic.Anthropic(base_url=thinking.url, api_key=KEY, max_retries=0) as opened:
        yield opened


def create(client, **fields):
    return client.messages.create(**ASK | fields)


def answer_call(message):
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id}
    reply = {"role": "user", "content": [result | {"content": [{"type": "text", "text": "3"}]}]}
    return [QUESTION, {"role": "assistant", "content": message.content}, reply]


def count_input(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_thinks_uses_a_tool_and_reads_its_result(client):
    first = create(client, thinking={"type": "enabled", "budget_tokens": 1024})
    Message.model_validate(first.to_dict())
    thought, call = first.content
    assert thought.thinking in THOUGHTS
    assert (call.name, call.input, first.stop_reason) == ("add", {"a": 2}, "tool_use")
    last = create(client, messages=answer_call(first))
    assert [block.type for block in last.content] == ["thinking", "text"]
    assert (last.content[1].text in ("a", "the"), last.stop_reason) == (True, "end_turn")
    assert count_input(last) > count_input(first) + first.usage.output_tokens


def test_a_stream_adds_up_to_the_whole_message(client):
    for messages in [QUESTION], answer_call(create(client)):
        expected = create(client, messages=messages)
        with client.messages.stream(**ASK | {"messages": messages}) as stream:
            found = stream.get_final_message()
        assert [block.model_dump(exclude_none=True) for block in found.content] == [
            block.model_dump(exclude_none=True) for block in expected.content
        ]
        assert found.stop_reason == expected.stop_reason
        assert found.usage.output_tokens == expected.usage.output_tokens
        assert count_input(found) == count_input(expected)


def test_the_stop_reason_tells_a_limit_from_a_stop_sequence(client):
    cut = create(client, max_tokens=3)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    thought = create(client).content[0].thinking
    stopped = create(client, stop_sequences=["zzz", thought[-2:]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", thought[-2:])
    assert stopped.content[0].thinking == thought[:-2].strip()


def test_count_tokens_gives_the_input_of_the_same_request(client):
    system = [{"type": "text", "text": "the oak", "cache_control": {"type": "ephemeral"}}]
    counts = []
    for fields in {}, {"system": system}, {"messages": answer_call(create(client))}:
        counts.append(client.messages.count_tokens(**PROMPT | fields).input_tokens)
        assert counts[-1] == count_input(create(client, max_tokens=1, **fields))
    assert counts[0] < counts[1] < counts[2]


def test_a_chosen_tool_and_an_output_format_are_enforced(client):
    schema = {"type": "object", "properties": {"b": {"const": 7}}, "required": ["b"]}
    schema["additionalProperties"] = False
    other = {"name": "other", "input_schema": schema}
    for fields in (
        {"tools": [TOOL, other], "tool_choice": {"type": "tool", "name": "other"}},
        {"tools": [other], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    ):
        call = create(client, **fields).content[-1]
        assert (call.name, call.input) == ("other", {"b": 7})
    config = {"format": {"type": "json_schema", "schema": schema}}
    assert json.loads(create(client, tools=[], output_config=config).content[-1].text) == {"b": 7}


def test_a_final_assistant_message_is_continued(client, thinking):
    messages = [QUESTION, {"role": "assistant", "content": "the"}]
    expected = thinking.client.chat.completions.create(
        model="m", messages=messages, max_tokens=1, extra_body={"continue_final_message": True}
    )
    found = create(client, messages=messages, tools=[], max_tokens=1)
    assert count_input(found) == expected.usage.prompt_tokens


def test_the_key_may_come_as_x_api_key(client, thinking):
    right, wrong = (
        httpx.post(
            f"{thinking.url}/v1/messages/count_tokens", json=PROMPT, headers={"x-api-key": key}
        )
        for key in (KEY, "wrong")
    )
    assert (right.status_code, wrong.status_code) == (200, 401)
    assert ErrorResponse.model_validate(wrong.json()).error.type == "authentication_error"
    with pytest.raises(anthropic.AuthenticationError):
        create(client.with_options(api_key="wrong"))


def said(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "This server has m"),
        ({"max_tokens": 10_000, "stream": True}, "invalid_request_error", "context length is"),
        ({"stop_sequences": ["a" * 999]}, "invalid_request_error", "`stop_sequences`"),
        ({"container": "a"}, "invalid_request_error", "`container` is not supported"),
        (said({"type": "document"}), "invalid_request_error", "`document`"),
        (said({"type": "tool_result"}), "invalid_request_error", "lacks 'tool_use_id'"),
        (said({"type": "text", "text": 1}), "invalid_request_error", "message 1"),
    ],
)
def test_a_refusal_has_anthropics_shape(client, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        create(client, **fields)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == kind
    assert words in error.message
