"""Prefill and decode on separate replicas give the answers of one replica, despite failures."""

import asyncio
import contextlib
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch
import transformers

from served_llm import (
    ENDLESS,
    IDS,
    PROMPT,
    REAL,
    adapters,
    assert_greedy,
    assert_scores_prompt,
    draw,
)
from servers import KEY, serving, until


@pytest.fixture(scope="module")
def split(folder):
    """A server with one prefill replica and two decode replicas."""
    stages = "--stages=prefill=1,decode=2:pp=2:batch=4"
    flags = (stages, "--dispatch=pull", "--return-tokens-as-token-ids")
    with serving(folder / "model", *adapters(folder), *flags) as server:
        yield server


def assert_scores_and_follows_a_format(server, model):
    pattern = "[a-c]{3}:[0-9]{2,6}"
    extra = {"structured_outputs": {"regex": pattern}}
    for prompt in IDS, IDS + IDS[1:] * 50:  # the long one takes several forward passes
        for choice in server.complete(prompt, extra, echo=True, logprobs=1, n=2, seed=0).choices:
            assert_scores_prompt(model, prompt, choice.logprobs)
            assert re.fullmatch(f"({PROMPT})+{pattern}", choice.text)
            assert len(choice.logprobs.tokens) == len(prompt) + len(choice.token_ids)


def test_a_real_model_answers_alike_when_disaggregated_and_matches_transformers():
    messages = [{"role": "user", "content": "Name three animals, with an emoji for each."}]
    answers = []
    for flags in [], ["--stages=prefill=1,decode=1"]:
        with serving(REAL, *flags) as server:
            ask = {
                "model": "m",
                "messages": messages,
                "max_tokens": 24,
                "extra_body": {"return_token_ids": True},
            }
            greedy = server.client.chat.completions.create(temperature=0, **ask).choices[0]
            sampled = server.client.chat.completions.create(seed=5, n=3, logprobs=True, **ask)
            answers.append((greedy, sampled.choices))
        assert (server.process.returncode, "replacement" in server.output) == (0, False)
    assert answers[0] == answers[1]
    assert len({choice.message.content for choice in sampled.choices}) == 3
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    real = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    expected = real.generate(**inputs, do_sample=False, max_new_tokens=24)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert greedy.token_ids == expected.tolist()
    assert greedy.message.content == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_kv_cache_passes_between_different_tp_and_pp(folder, model):
    with serving(
        folder / "model", "--stages=prefill=1:tp=3,decode=1:tp=2:pp=2", "--replays=0"
    ) as server:
        for choice in server.complete(
            PROMPT, ENDLESS, temperature=0, logprobs=0, max_tokens=20, n=2
        ).choices:
            assert_greedy(model, IDS, choice)
        assert server.metric("stage_seconds_sum", stage="decode", phase="transfer") > 0
        assert_scores_and_follows_a_format(server, model)
        server.await_rest()

        # With no replays allowed, losing a replica in mid-stream raises an error in the client.
        stream = server.complete(PROMPT, ENDLESS, stream=True, max_tokens=4000)
        for _ in range(3):
            next(stream)
        server.kill_workers()
        with pytest.raises(openai.APIError, match="`decode` was lost"):
            list(stream)


def test_one_replica_with_tp_and_pp_scores_prompts_and_follows_formats(folder, model):
    with serving(folder / "model", "--tp=2", "--pp=2") as server:
        assert_scores_and_follows_a_format(server, model)


# Gemma 3 has two kinds of layer, and every tp rank of DeepSeek holds the same latents.
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_the_kv_cache_of_other_families_passes_between_layouts(project, family):
    project.set_model(family)
    with serving(project.path / "model", "--stages=prefill=1:tp=2,decode=1:pp=2") as server:
        choice = server.complete(PROMPT, ENDLESS, temperature=0, logprobs=0).choices[0]
        assert server.metric("stage_seconds_sum", stage="decode", phase="transfer") > 0
    assert_greedy(project.model, IDS, choice)


def test_a_kv_cache_too_large_for_the_buffers_is_refused_with_its_size(folder, model):
    cache = model(torch.tensor([IDS])).past_key_values
    size = 2 * sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    flags = ("--stages=prefill=1,decode=1", "--dtype=bfloat16", "--buffer-mib=0.005")
    with serving(folder / "model", *flags) as server:
        with pytest.raises(openai.APIError, match=f"take {size} bytes.*--buffer-mib"):
            server.complete(PROMPT, ENDLESS)
        assert server.complete("a", ENDLESS, max_tokens=4).usage.completion_tokens == 4


@pytest.mark.parametrize("name", ["whole", "split"])
def test_a_stream_equals_the_unstreamed_answer_and_ends_with_usage(request, name):
    server = request.getfixturevalue(name)
    settings = {"n": 2, "seed": 3, "max_tokens": 50}
    full = server.complete([PROMPT, "a"], ENDLESS, **settings).choices[0].text
    settings["stop"] = full[20:23]
    expected = server.complete([PROMPT, "a"], ENDLESS, **settings)
    assert (expected.choices[0].text, expected.choices[0].finish_reason) == (
        full[: full.index(full[20:23])],
        "stop",
    )
    *chunks, last = server.complete(
        [PROMPT, "a"], ENDLESS, stream=True, stream_options={"include_usage": True}, **settings
    )
    assert (last.choices, last.usage.total_tokens) == ([], expected.usage.total_tokens)
    assert last.usage.completion_tokens == sum(len(choice.token_ids) for choice in expected.choices)
    for choice in expected.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]


def test_a_flag_makes_ids_the_default_names_of_tokens(split):
    for extra, name in (({}, "token_id:1"), ({"return_tokens_as_token_ids": False}, "<s>")):
        choice = split.complete("a", extra, echo=True, logprobs=0, max_tokens=0).choices[0]
        assert choice.logprobs.tokens[0] == name


def test_a_kv_cache_that_is_lost_before_decode_is_prefilled_again(split, whole):
    blockers = [split.complete("a", ENDLESS, stream=True, max_tokens=4000) for _ in range(8)]
    until(lambda: split.metric("running_requests", stage="decode") == 8)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(draw, split, 1)
        until(lambda: split.metric("output_bytes", stage="prefill") > 0)
        replays = split.metric("replays_total")
        prefill = min(split.workers(), key=lambda worker: (worker.create_time(), worker.pid))
        prefill.kill()
        until(lambda: split.metric("replays_total") > replays)
        for stream in blockers:
            stream.close()
    assert answer.result() == draw(whole, 1)
    split.await_rest()


def test_twenty_kills_under_load_lose_no_request_and_change_no_token(split, whole):
    expected = [draw(whole, seed) for seed in range(12)]
    is_over = threading.Event()

    def keep_asking(seed):
        answers = []
        while not is_over.is_set():
            answers.append(draw(split, seed))
        return answers

    chance = random.Random(0)
    replays = split.metric("replays_total")
    with ThreadPoolExecutor(len(expected)) as pool:
        answers = pool.map(keep_asking, range(len(expected)))
        try:
            for _ in range(20):
                until(
                    lambda: split.metric("replicas") == 3 and split.metric("running_requests") > 3
                )
                lost = split.metric("lost_replicas_total")
                chance.choice(split.workers()).kill()
                until(lambda lost=lost: split.metric("lost_replicas_total") > lost)
        finally:
            is_over.set()
    for found, right in zip(answers, expected, strict=True):
        assert found == [right] * max(1, len(found))
    assert split.metric("replays_total") >= replays + 20
    split.await_rest()


async def flood(server, count):
    """Sends `count` requests on raw sockets, since a client library is slower than the server."""
    numbers = iter(range(count))

    async def ask():
        for number in numbers:
            is_cut = number % 10 == 0
            body = json.dumps(
                {"prompt": "abc", "max_tokens": 4000 if is_cut else 2, "stream": number % 20 == 0}
                | ENDLESS
            )
            reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
            with contextlib.closing(writer):
                writer.write(
                    f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
                    f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if not is_cut:
                    assert (await reader.read()).startswith(b"HTTP/1.1 200")
                elif number % 20 == 0:
                    await reader.readline()
                else:
                    await asyncio.sleep(0.01)

    await asyncio.gather(*(ask() for _ in range(32)))


def test_ten_thousand_requests_with_a_tenth_disconnecting_leak_nothing(split):
    def count():
        split.await_rest()
        processes = [psutil.Process(split.process.pid), *split.workers()]
        return [
            (each.num_fds(), each.num_threads(), len(each.net_connections())) for each in processes
        ]

    until(lambda: split.metric("replicas") == 3)
    split.client.close()
    asyncio.run(flood(split, 300))
    before = count()
    asyncio.run(flood(split, 10_000))
    until(lambda: count() == before, seconds=10)
