"""Training on completions that must have a format, or that `min_p` truncates."""

import json

import jsonschema
import llguidance.hf
import pytest
import regex
import torch

import chats
from step_checks import LARGE_STEP, assert_gradient_of_autograd

PATTERN = "(Oak|the|tree)( [0-9]{1,2})+[.]"
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
        "ok": {"type": "boolean"},
    },
    "required": ["n", "ok"],
    "additionalProperties": False,
}


@pytest.fixture
def tokenizer(project):
    tokenizer = chats.make_tokenizer("byte-level", None)
    project.model = chats.save_model(project.path / "model", tokenizer)
    return tokenizer


def list_allowed(tokenizer, sample):
    """Returns the tokens that llguidance allows at each position of a completion."""
    matcher = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(tokenizer), llguidance.LLMatcher.grammar_from_regex(PATTERN)
    )
    rows = []
    for token in sample["completion_ids"]:
        rows.append(list(matcher.compute_logit_bias()))
        matcher.consume_token(token)
    return torch.tensor(rows) > 0


@pytest.mark.parametrize(
    ("sampling", "placement"),
    [
        ({}, "auto"),
        ({"temperature": 0.8, "top_k": 5}, "{train: {tp: 2, pp: 2}, generate: {dp: 2, tp: 3}}"),
    ],
)
def test_the_trainer_renormalises_over_what_the_sampler_allowed(
    project, workers, tokenizer, sampling, placement
):
    settings = json.dumps(sampling | {"regex": PATTERN})
    run = project.train(LARGE_STEP, f"sampling={settings}", f"placement={placement}", on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    for line in run.samples:
        assert regex.fullmatch(PATTERN, line["completion"], partial=line["finish"] == "length")
    truth = sampling | {"allowed": lambda sample: list_allowed(tokenizer, sample)}
    _, norm = assert_gradient_of_autograd(project, run, sampling=truth, known_ids=len(tokenizer))
    assert norm > 0


def test_a_completion_follows_the_schema_or_is_cut_off(project, workers, tokenizer):
    sampling = {"json_schema": SCHEMA, "max_new_tokens": 19}
    run = project.train(f"sampling={json.dumps(sampling)}", "steps=2", on=workers)
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    assert set(run.column("finish")) == {"stop", "length"}
    for line in run.samples:
        if line["finish"] == "stop":
            jsonschema.validate(json.loads(line["completion"]), SCHEMA)


def test_min_p_keeps_the_tokens_that_transformers_keeps(project, workers):
    run = project.train(LARGE_STEP, "sampling={min_p: 0.3, temperature: 0.8}", on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    assert_gradient_of_autograd(project, run, sampling={"min_p": 0.3, "temperature": 0.8})
