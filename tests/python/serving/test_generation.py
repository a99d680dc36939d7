"""Served tokens and log-probabilities, against transformers and PEFT."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import tiny
from served_llm import ENDLESS, IDS, PROMPT, assert_greedy, log_probs
from servers import KEY


@pytest.mark.quick
def test_concurrent_requests_to_different_adapters_match_peft(whole, folder, model):
    names = ["m", "some", "all"] * 2
    assert [each.id for each in whole.client.models.list()] == names[:3]
    with ThreadPoolExecutor(len(names)) as pool:
        results = pool.map(
            lambda name: whole.complete(
                PROMPT, ENDLESS, model=name, temperature=0, logprobs=0, max_tokens=80
            ),
            names,
        )
    for name, result in zip(names, results, strict=True):
        expected = (
            model
            if name == "m"
            else peft.PeftModel.from_pretrained(copy.deepcopy(model), folder / name)
        )
        assert_greedy(expected, IDS, result.choices[0])


def test_a_known_prefix_is_not_computed_again_and_changes_nothing(whole):
    prompt = "0123456789" * 7
    first, second, other = (
        whole.complete(text, seed=1, logprobs=2) for text in (prompt, prompt, prompt[:40] + "abc")
    )
    assert first.choices == second.choices
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second, other)] == [
        0,
        64,
        32,
    ]


def test_a_client_cannot_tell_from_the_cache_what_another_has_sent(whole):
    def count_cached(client):
        answer = whole.complete("9876543210" * 4, **client)
        return answer.usage.prompt_tokens_details.cached_tokens

    fields = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    clients = [
        {},
        {"extra_headers": {"Authorization": f"bearer {KEY}"}},  # A different, valid header.
        *({"extra": {field: name}} for field in fields for name in "ab"),
    ]
    assert {count_cached(client) for client in clients} == {0}
    assert {count_cached(client) for client in clients} == {32}


def test_log_probabilities_include_the_temperature_and_the_bias(whole, model):
    bias = torch.zeros(tiny.VOCABULARY)
    bias[[5, tiny.EOS]] = torch.tensor([1.5, -100])
    choice = whole.complete(
        PROMPT, temperature=0.7, logprobs=3, seed=2, logit_bias={"5": 1.5, str(tiny.EOS): -100}
    ).choices[0]
    expected = log_probs(model, IDS, choice.token_ids, 0.7, bias)
    for token, found, top, row in zip(
        choice.token_ids,
        choice.logprobs.token_logprobs,
        choice.logprobs.top_logprobs,
        expected,
        strict=True,
    ):
        assert found == pytest.approx(row[token].item(), abs=1e-4)
        assert sorted(top.values(), reverse=True)[:3] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-4
        )


@pytest.mark.parametrize("bias", [0, 5])
def test_penalties_count_the_samples_own_tokens_and_add_to_the_bias(whole, model, bias):
    tokens = (
        whole.complete(
            PROMPT,
            ENDLESS,
            temperature=0,
            presence_penalty=0.5,
            frequency_penalty=0.25,
            logit_bias={"5": bias} if bias else {},
            max_tokens=40,
        )
        .choices[0]
        .token_ids
    )
    seen = torch.nn.functional.one_hot(torch.tensor(tokens), tiny.VOCABULARY)
    counts = seen.cumsum(0) - seen
    shifts = -0.5 * (counts > 0) - 0.25 * counts
    shifts[:, 5] += bias
    assert tokens == log_probs(model, IDS, tokens, bias=shifts).argmax(-1).tolist()
