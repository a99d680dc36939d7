"""`/v1/responses`, through OpenAI's client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from client_agents import ADD, TOOLS
from thinkers import THOUGHTS

ASK = {"model": "m", "input": "2", "tools": [{"type": "function", **ADD}], "temperature": 0}


def create(server, **fields):
    return server.client.responses.create(**ASK | fields)


def answer_call(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "3"}


def test_a_response_has_the_reasoning_and_the_call_of_the_same_chat(thinking):
    response = create(thinking, extra_body={"seed": 1})
    Response.model_validate(response.to_dict())
    chat = thinking.client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "2"}],
        tools=TOOLS,
        temperature=0,
        seed=1,
        logprobs=True,
    )
    (reasoning, call), (choice,) = response.output, chat.choices
    assert (reasoning.type, call.type, response.status) == (
        "reasoning",
        "function_call",
        "completed",
    )
    assert reasoning.content[0].text == choice.message.reasoning_content
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 2})
    assert call.call_id == choice.message.tool_calls[0].id
    usage, tokens = response.usage, [each.token for each in choice.logprobs.content]
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, len(tokens))
    # A line break separates the reasoning from its closing marker.
    assert usage.output_tokens_details.reasoning_tokens == tokens.index("</think>") - 1


def test_previous_response_id_stands_for_the_whole_conversation(thinking):
    first = create(thinking)
    question = {"role": "user", "content": [{"type": "input_text", "text": "2"}]}
    resent = create(thinking, input=[question, *first.output, answer_call(first)])
    linked = create(thinking, input=[answer_call(first)], previous_response_id=first.id)
    assert linked.output_text in ("a", "the")
    assert linked.output[0].content[0].text in THOUGHTS
    assert linked.output_text == resent.output_text
    assert linked.usage.input_tokens == resent.usage.input_tokens

    earlier = [question, *first.output, answer_call(first), *linked.output]
    sizes = [
        create(thinking, max_output_tokens=1, **fields).usage.input_tokens
        for fields in ({"input": [*earlier, question]}, {"previous_response_id": linked.id})
    ]
    assert sizes[0] == sizes[1] > linked.usage.input_tokens - first.usage.output_tokens


def test_instructions_apply_to_one_response_only(thinking):
    def count_after(**fields):
        first = create(thinking, max_output_tokens=1, **fields)
        second = create(thinking, max_output_tokens=1, previous_response_id=first.id)
        return first.usage.input_tokens, second.usage.input_tokens

    plain, instructed = count_after(), count_after(instructions="the oak tree")
    assert instructed[0] > plain[0]
    assert instructed[1] - plain[1] < instructed[0] - plain[0]


def test_only_a_stored_response_of_the_same_client_can_be_continued(thinking):
    for fields in {"store": False}, {"extra_headers": {"x-api-key": "someone else"}}:
        with pytest.raises(openai.BadRequestError) as caught:
            create(thinking, previous_response_id=create(thinking, **fields).id)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize("kind", ["function_call_arguments", "output_text"])
def test_a_stream_has_valid_events_that_add_up_to_the_response(thinking, kind):
    first = create(thinking)
    later = {"input": [answer_call(first)], "previous_response_id": first.id}
    ask = ASK | {"extra_body": {"seed": 1}} | (later if kind == "output_text" else {})
    expected = create(thinking, **ask)
    events = list(create(thinking, stream=True, **ask))
    validate = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    assert [validate(each.to_dict()).sequence_number for each in events] == [*range(len(events))]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    done = [each.item for each in events if each.type == "response.output_item.done"]
    assert done == events[-1].response.output

    def join(kind):
        return "".join(each.delta for each in events if each.type == f"response.{kind}.delta")

    assert join("reasoning_text") == expected.output[0].content[0].text
    assert join(kind) == (expected.output_text or expected.output[1].arguments)
    with thinking.client.responses.stream(**ask) as stream:
        final = stream.get_final_response()
    assert final.output_text == expected.output_text
    assert final.usage.output_tokens_details == expected.usage.output_tokens_details


def test_a_response_that_is_cut_off_is_incomplete(thinking):
    last = list(create(thinking, max_output_tokens=3, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in last.response, create(thinking, max_output_tokens=3):
        assert response.status == response.output[-1].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


def test_a_named_function_is_called(thinking):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    wait = {"type": "function", "name": "wait"}
    response = create(
        thinking, tools=[*ASK["tools"], wait | {"parameters": empty}], tool_choice=wait
    )
    assert (response.output[-1].name, json.loads(response.output[-1].arguments)) == ("wait", {})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "`input`: "),
        ({"input": [{"role": "user"}]}, "input.0", "lacks 'content'"),
        ({"input": [{"role": "pirate", "content": "a"}]}, "input", "`input`: "),
        ({"input": [{"role": "assistant", "content": ["ab", "c"]}]}, "input.0", "malformed"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "`item_reference`"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.name", "`tools.0"),
        ({"background": True}, "background", "`background`"),
        ({"conversation": "a"}, "conversation", "not supported"),
        ({"temperature": -1}, "temperature", "`temperature`"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "has no `reasoning.effort`"),
        ({"max_output_tokens": 10**6}, "input", "lower `max_output_tokens`"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}, "tools": []},
            "text.format",
            "cannot be enforced",
        ),
    ],
)
def test_a_refusal_names_the_field_that_the_client_has_sent(thinking, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(thinking, stream=stream, **fields)
    assert caught.value.param == param
