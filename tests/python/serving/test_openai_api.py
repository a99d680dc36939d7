"""The server accepts what OpenAI's client sends, and refuses the rest in OpenAI's format."""

import functools
import inspect
import json

import httpx
import openai
import pytest

import tiny
from served_llm import POSITIONS


def test_a_chat_streams_through_the_clients_own_helper(whole):
    ask = {
        "model": "m",
        "seed": 4,
        "max_completion_tokens": 30,
        "logit_bias": {str(tiny.EOS): 3},
        "logprobs": True,
        "top_logprobs": 2,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}],
    }
    expected = whole.client.chat.completions.create(**ask).choices[0]
    with whole.client.chat.completions.stream(**ask) as stream:
        found = stream.get_final_completion().choices[0]
    assert (found.message.role, found.message.content, found.finish_reason) == (
        "assistant",
        expected.message.content,
        "stop",
    )
    assert found.logprobs.content == expected.logprobs.content


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "This server has m, some, all"),
        ({"temprature": 1}, 400, "The nearest is `temperature`"),
        ({"n": 0}, 400, "`n`: "),
        ({"prompt": []}, 400, "no tokens"),
        ({"prompt": [0.5] * 100_000}, 400, "`prompt.0`: "),
        ({"prompt": [1, 999]}, 400, "ids from 0 to"),
        ({"logit_bias": {"999": 1}}, 400, "`logit_bias` must have ids"),
        ({"max_tokens": POSITIONS}, 400, "context length is 4,096 tokens"),
        ({"max_tokens": POSITIONS, "stream": True}, 400, "context length is 4,096 tokens"),
        ({"prompt": "a" * 100_000}, 400, "the prompt has at least"),
        ({"prompt": "a" * 2**20}, 413, "--max-body-mib"),
        ({"prompt": "\ud800"}, 400, "JSON object"),
        ({"user": float("nan")}, 400, "not finite"),
        ({"user": json.loads("[" * 300 + "]" * 300)}, 400, "recursion limit"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(whole, fields, status, words):
    response = whole.http.post("/v1/completions", content=json.dumps({"prompt": "a"} | fields))
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


# A value for each of the official client's parameters that changes no answer.
HARMLESS = {
    "best_of": 2,
    "function_call": "none",
    "functions": [],
    "metadata": {"run": "7"},
    "modalities": ["text"],
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "abc"},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "response_format": {"type": "text"},
    "safety_identifier": "someone",
    "service_tier": "flex",
    "stop": "",
    "store": True,
    "stream_options": {"include_obfuscation": True},
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
    "user": "someone",
    "verbosity": "medium",
}
# A value for each of the client's parameters that asks for something the server cannot do.
UNSUPPORTED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "best_of": 3,
    "function_call": {"name": "add"},
    "functions": [{"name": "add"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "reasoning_effort": "high",
    "suffix": "the end",
    "verbosity": "low",
    "web_search_options": {},
}


@pytest.mark.parametrize("route", ["completions", "chat"])
def test_openais_parameters_change_nothing_or_are_refused_by_name(whole, route):
    create, given = {
        "completions": (whole.client.completions.create, {"prompt": "abc"}),
        "chat": (
            whole.client.chat.completions.create,
            {"messages": [{"role": "user", "content": "abc"}]},
        ),
    }[route]
    ask = functools.partial(create, model="m", seed=1, n=2, max_tokens=8, **given)
    known = inspect.signature(create).parameters
    harmless = {name: value for name, value in HARMLESS.items() if name in known}
    assert ask(**harmless).choices == ask().choices
    for name in UNSUPPORTED.keys() & known:
        with pytest.raises(openai.BadRequestError, match=f"`{name}"):
            ask(**{name: UNSUPPORTED[name]})


def test_a_reply_can_be_sent_back_and_missing_content_is_empty(whole):
    question = {"role": "user", "content": "abc"}

    def go_on(*messages):
        answer = whole.client.chat.completions.create(
            model="m", messages=[question, *messages, question], seed=1, max_tokens=8
        )
        return answer.usage.prompt_tokens, answer.choices

    ask = {"model": "m", "messages": [question], "logit_bias": {tiny.EOS: -100}, "stop": "b"}
    ask |= {"seed": 2, "max_tokens": 1000}
    with whole.client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for answer in whole.client.chat.completions.create(**ask), streamed:
        reply = answer.choices[0].message
        assert reply.content
        expected = go_on({"role": "assistant", "content": reply.content})
        hint = {"type": "text", "text": reply.content, "prompt_cache_breakpoint": {}}
        for form in (
            reply,
            reply.model_dump() | {"annotations": [], "tool_calls": []},
            {"role": "assistant", "content": None, "refusal": reply.content},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": reply.content}]},
            {"role": "assistant", "content": [hint]},
        ):
            assert go_on(form) == expected
    for role in ("assistant", "user"):
        expected = go_on({"role": role, "content": ""})
        for content in ({}, {"content": None}, {"content": []}):
            assert go_on({"role": role} | content) == expected
    with pytest.raises(openai.BadRequestError, match="served for text only"):
        go_on({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]})


def test_the_api_key_guards_every_route_but_health(whole):
    assert [
        httpx.get(whole.url + path).status_code for path in ("/health", "/metrics", "/nowhere")
    ] == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        whole.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="POST /v1/completions"):
        whole.client.images.generate(prompt="a")
