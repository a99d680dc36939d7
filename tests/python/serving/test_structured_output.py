"""Answers that must match a JSON schema, a regular expression, a choice or a grammar."""

import functools
import json
import re
from typing import Literal

import openai
import pydantic
import pytest

import tiny
from served_llm import IDS, log_probs
from thinkers import THOUGHTS

MESSAGES = [{"role": "user", "content": "1"}]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_sure: bool


def test_the_clients_parse_helpers_get_their_type_after_the_reasoning(thinking):
    client = thinking.client
    answer = client.chat.completions.parse(
        model="m", messages=MESSAGES, response_format=Verdict, temperature=0
    )
    message = answer.choices[0].message
    assert isinstance(message.parsed, Verdict)
    assert message.reasoning_content in THOUGHTS
    response = client.responses.parse(model="m", input="1", text_format=Verdict, temperature=0)
    assert response.output_parsed == message.parsed


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"regex": r"[0-9]{2}-[a-c]+\."}, r"[0-9]{2}-[a-c]+\."),
        ({"choice": ["1+1", "(a|b)", "café.", "x/y"]}, r"1\+1|\(a\|b\)|café\.|x/y"),
        ({"grammar": 'start: "x" | "(" start ")"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "yes" | "no" [0-9]'}, "yes|no[0-9]"),
        ({"json": {"enum": [1, "a"]}}, '1|"a"'),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
    ],
)
def test_every_sample_has_the_format(thinking, given, pattern):
    extra = {"structured_outputs": given}
    texts = [
        each.text for each in thinking.complete("a", extra, n=8, seed=0, max_tokens=99).choices
    ]
    answer = thinking.client.chat.completions.create(
        model="m", messages=MESSAGES, temperature=0, extra_body=extra
    )
    for text in *texts, answer.choices[0].message.content:
        assert re.fullmatch(pattern, text)


def test_json_object_begins_an_object_and_a_cut_off_answer_says_so(thinking):
    extra = {"response_format": {"type": "json_object"}}
    for choice in thinking.complete("a", extra, n=8, seed=0, max_tokens=12).choices:
        assert choice.text.startswith("{")
        assert choice.finish_reason == "length" or isinstance(json.loads(choice.text), dict)


def test_log_probabilities_are_renormalised_over_the_allowed_tokens(whole, model):
    extra = {"structured_outputs": {"regex": "[a-e]{6}"}}
    choice = whole.complete(IDS, extra, seed=0, logprobs=0).choices[0]
    *tokens, end = choice.token_ids
    allowed = tiny.encode("abcde")
    rows = log_probs(model, IDS, tokens)[:, allowed].log_softmax(-1)
    expected = [row[allowed.index(token)].item() for row, token in zip(rows, tokens, strict=True)]
    assert end == tiny.EOS
    assert choice.logprobs.token_logprobs == pytest.approx([*expected, 0], abs=1e-4)


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


DEEP = functools.reduce(lambda items, _: {"type": "array", "items": items}, range(70), {})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (with_schema({"enum": list(map(str, range(50_000)))}), "has over 131,072 characters"),
        (with_schema(DEEP), "nested over 64 levels"),
        (with_schema({"type": "nothing"}), "cannot be enforced"),
        ({"structured_outputs": {"regex": "(a"}}, "cannot be enforced"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "cannot be enforced"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "several formats"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "Remove `ignore_eos`"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused_by_name(thinking, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        thinking.client.chat.completions.create(model="m", messages=MESSAGES, extra_body=fields)
    assert caught.value.param == next(iter(fields))
