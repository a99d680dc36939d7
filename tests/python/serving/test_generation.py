"""Served tokens and log-probabilities, against transformers and PEFT."""

import copy
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import torch
import transformers

import tiny
from served_llm import ENDLESS, IDS, PROMPT, assert_greedy, assert_scores_prompt, log_probs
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


def test_an_answer_enters_the_prefix_cache_and_changes_nothing(whole):
    answer = whole.complete(IDS, ENDLESS, seed=1, max_tokens=40).choices[0].token_ids
    warm, cold = (
        whole.complete([*IDS, *answer, 5], {"cache_salt": salt}, seed=1, logprobs=1)
        for salt in (None, "cold")
    )
    assert warm.choices == cold.choices
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (warm, cold)] == [80, 0]


@pytest.mark.parametrize(("min_p", "penalty"), [(0.3, 1), (0, 1.7), (0.2, 0.6)])
def test_min_p_and_the_repetition_penalty_match_transformers(whole, model, min_p, penalty):
    prompt, extra = IDS[:8], ENDLESS | {"min_p": min_p, "repetition_penalty": penalty}
    choice = whole.complete(prompt, extra, temperature=0.7, seed=1, logprobs=0).choices[0]
    process = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    ids = torch.tensor([prompt + choice.token_ids])
    logits = model(ids).logits.detach()[..., : tiny.KNOWN_IDS]
    expected = [
        process(ids[:, :at], logits[:, at - 1]).log_softmax(-1)[0, token].item()
        for at, token in enumerate(choice.token_ids, len(prompt))
    ]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    plain = log_probs(model, prompt, choice.token_ids, 0.7)[range(16), choice.token_ids]
    assert expected != pytest.approx(plain.tolist(), abs=1e-2)


@pytest.mark.parametrize("tokens", [0, 3])
def test_echo_scores_each_prompt_of_a_batch_even_if_it_is_cached(whole, model, tokens):
    prompts = [IDS, IDS[:1], IDS[:20], IDS]
    # The sampling settings must not reach the prompt's log-probabilities.
    settings = {"temperature": 0.5, "top_p": 0.5, "logit_bias": {"5": 3}, "n": 2, "seed": 0}
    plain = whole.complete(prompts, ENDLESS, max_tokens=3, logprobs=2, **settings)
    answer = whole.complete(prompts, ENDLESS, max_tokens=tokens, logprobs=2, echo=True, **settings)
    assert answer.usage.completion_tokens == 8 * tokens
    for choice, unechoed in zip(answer.choices, plain.choices, strict=True):
        prompt = prompts[choice.index // 2]
        assert_scores_prompt(model, prompt, choice.logprobs)
        own = choice.logprobs.token_logprobs[len(prompt) :]
        assert own == unechoed.logprobs.token_logprobs[:tokens]
        assert choice.text == PROMPT[: len(prompt) - 1] + (unechoed.text if tokens else "")
        assert (choice.finish_reason, choice.prompt_token_ids) == ("length", prompt)


def test_an_echo_streams_as_it_is_returned_whole_with_the_offsets_of_its_tokens(whole):
    settings = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 5}
    settings["logit_bias"] = dict.fromkeys(map(str, range(len(tiny.SPECIAL))), -100)
    choice = whole.complete(PROMPT, **settings).choices[0]
    assert choice.logprobs.tokens == ["<s>", *choice.text]
    assert choice.logprobs.text_offset == [0, *range(len(PROMPT) + 5)]
    pieces = [chunk.choices[0] for chunk in whole.complete(PROMPT, stream=True, **settings)]
    assert "".join(piece.text for piece in pieces) == choice.text
    for key, values in choice.logprobs:
        assert [each for piece in pieces for each in getattr(piece.logprobs, key)] == values
    with pytest.raises(openai.BadRequestError, match="set `echo`"):
        whole.complete(PROMPT, max_tokens=0)


def test_token_ids_are_returned_where_vllm_puts_them(whole):
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = whole.complete(PROMPT, extra, logprobs=0, seed=0).choices[0]
    assert choice.prompt_token_ids == IDS
    assert choice.logprobs.tokens == [f"token_id:{each}" for each in choice.token_ids]

    ask = {"model": "m", "messages": [{"role": "user", "content": "abc"}], "extra_body": extra}
    ask |= {"logprobs": True, "seed": 0, "max_tokens": 8}
    answer = whole.client.chat.completions.create(**ask)
    (choice,) = answer.choices
    assert answer.prompt_token_ids == [tiny.BOS, *tiny.encode("user:abc\nassistant:")]
    names = [each.token for each in choice.logprobs.content]
    assert names == [f"token_id:{each}" for each in choice.token_ids]
    chunks = list(whole.client.chat.completions.create(stream=True, **ask))
    assert chunks[0].prompt_token_ids == answer.prompt_token_ids
    assert [each for chunk in chunks for each in chunk.choices[0].token_ids] == choice.token_ids


def test_a_continued_message_is_the_completion_of_its_text(whole):
    messages = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "the"}]
    answer = whole.client.chat.completions.create(
        model="m",
        messages=messages,
        seed=0,
        max_tokens=8,
        extra_body={"continue_final_message": True, "return_token_ids": True},
    )
    expected = whole.complete("user:abc\nassistant:the", seed=0, max_tokens=8).choices[0]
    assert answer.prompt_token_ids == expected.prompt_token_ids
    assert answer.choices[0].message.content == expected.text
