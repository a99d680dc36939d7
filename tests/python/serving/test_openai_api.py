"""Language models through OpenAI's client, against transformers."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import peft
import psutil
import pytest
import torch
import transformers

import tiny
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.openai.detokenizer import ChoiceDelta, IncrementalDetokenizer
from rollmesh.serving.openai.formatters import ChatFormatter
from rollmesh.serving.openai.protocol import ChatCompletionRequest
from servers import KEY, command, serving, until

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "the quick brown fox jumps over the lazy dog"
IDS = [tiny.BOS, *tiny.encode(PROMPT)]
ENDLESS = {"ignore_eos": True}
POSITIONS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served")
    model = tiny.make_model("llama3", max_position_embeddings=POSITIONS, num_hidden_layers=3)
    model.save_pretrained(path / "model")
    tiny.make_tokenizer().save_pretrained(path / "model")
    torch.manual_seed(0)
    for name, modules in {"some": ["q_proj", "v_proj"], "all": "all-linear"}.items():
        config = peft.LoraConfig(
            r=4,
            lora_alpha=6,
            target_modules=modules,
            init_lora_weights=False,
            use_rslora=name == "all",
        )
        peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(path / name)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def adapters(folder):
    return [f"--lora={name}={folder / name}" for name in ("some", "all")]


@pytest.fixture(scope="module")
def whole(folder):
    with serving(folder / "model", *adapters(folder), "--max-body-mib=1") as server:
        yield server


@pytest.fixture(scope="module")
def split(folder):
    stages = "--stages=prefill=1,decode=2:pp=2:batch=4"
    with serving(folder / "model", *adapters(folder), stages, "--dispatch=pull") as server:
        yield server


def log_probs(model, prompt, tokens, temperature=1, bias=0):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] + bias
    logits[:, tiny.KNOWN_IDS :] = -torch.inf
    return (logits / temperature).log_softmax(-1)


def assert_greedy(model, prompt, choice):
    expected = log_probs(model, prompt, choice.token_ids)
    assert choice.token_ids == expected.argmax(-1).tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


def draw(server, seed, tokens=60):
    settings = {"n": 1 + seed % 3, "seed": seed, "max_tokens": tokens, "logprobs": 0, "top_p": 0.9}
    choices = server.complete(
        PROMPT[seed % 40 :], ENDLESS, model=("m", "some", "all")[seed % 3], **settings
    ).choices
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]


def test_a_real_model_is_the_same_whole_and_split_and_greedy_is_transformers():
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


def test_a_stream_never_shows_half_a_character_or_the_start_of_a_stop():
    tokenizer = Tokenizer(Pretrained(REAL))
    ids = tokenizer.encode(["naïve 🦊 END or ENDING 漢"])[0]
    choice, pieces = IncrementalDetokenizer(tokenizer, ["ENDING"], ()), []
    for token in ids:
        choice.add(token, 0, None, [])
        pieces.append(choice.take().text)
    assert ("".join(pieces), choice.finish) == ("naïve 🦊 END or ", "stop")
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == tokenizer.decode(ids)


def test_a_tool_call_is_held_back_from_the_text_and_given_whole():
    tool = {"type": "function", "function": {"name": "add"}}
    form = ChatCompletionRequest(
        messages=[{"role": "user", "content": "?"}], tools=[tool], stream=True
    )
    for name, content in [("add", "Well. "), ("other", None)]:
        text = f'Well. <tool_call>{{"name": "{name}", "arguments": {{"a": 1}}}}</tool_call>'
        shape = ChatFormatter(form, None)
        chunks = [
            shape.describe(0, piece)
            for piece in [*map(ChoiceDelta, text), ChoiceDelta(finish="stop")]
        ]
        assert "".join(chunk["delta"]["content"] for chunk in chunks) == (content or text)
        calls = [call["function"] for call in chunks[-1]["delta"].get("tool_calls", [])]
        expected = (
            ([{"name": "add", "arguments": '{"a": 1}'}], "tool_calls") if content else ([], "stop")
        )
        assert (calls, chunks[-1]["finish_reason"]) == expected


def test_keys_pass_between_different_tp_and_pp(folder, model):
    with serving(
        folder / "model", "--stages=prefill=1:tp=3,decode=1:tp=2:pp=2", "--replays=0"
    ) as server:
        for choice in server.complete(
            PROMPT, ENDLESS, temperature=0, logprobs=0, max_tokens=20, n=2
        ).choices:
            assert_greedy(model, IDS, choice)
        assert server.metric("stage_seconds_sum", stage="decode", phase="transfer") > 0
        server.await_rest()

        # S6: with no replay to spare, a loss in the middle of a stream is the client's exception.
        stream = server.complete(PROMPT, ENDLESS, stream=True, max_tokens=4000)
        for _ in range(3):
            next(stream)
        for worker in server.workers():
            worker.kill()
        with pytest.raises(openai.APIError, match="`decode` was lost"):
            list(stream)


def test_adapters_share_passes_and_match_peft(whole, folder, model):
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
        {"extra_headers": {"Authorization": f"bearer {KEY}"}},  # another header that it admits
        *({"extra": {field: name}} for field in fields for name in "ab"),
    ]
    assert {count_cached(client) for client in clients} == {0}
    assert {count_cached(client) for client in clients} == {32}


def test_log_probabilities_are_those_of_the_draw(whole, model):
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


def test_penalties_count_the_samples_own_tokens(whole, model):
    tokens = (
        whole.complete(
            PROMPT,
            ENDLESS,
            temperature=0,
            presence_penalty=0.5,
            frequency_penalty=0.25,
            max_tokens=40,
        )
        .choices[0]
        .token_ids
    )
    seen = torch.nn.functional.one_hot(torch.tensor(tokens), tiny.VOCABULARY)
    counts = seen.cumsum(0) - seen
    assert (
        tokens
        == log_probs(model, IDS, tokens, bias=-0.5 * (counts > 0) - 0.25 * counts)
        .argmax(-1)
        .tolist()
    )


@pytest.mark.parametrize("name", ["whole", "split"])
def test_s7_a_stream_is_the_whole_answer_and_ends_with_usage(request, name):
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
        ({"max_tokens": POSITIONS}, 400, "context is 4,096 tokens"),
        ({"max_tokens": POSITIONS, "stream": True}, 400, "context is 4,096 tokens"),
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
# And one that asks for an answer which the server cannot give.
UNSUPPORTED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "best_of": 3,
    "function_call": {"name": "add"},
    "functions": [{"name": "add"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "reasoning_effort": "high",
    "response_format": {"type": "json_object"},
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
    with pytest.raises(openai.BadRequestError, match="`image_url`"):
        go_on({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]})


def test_the_key_guards_all_but_health(whole):
    assert [
        httpx.get(whole.url + path).status_code for path in ("/health", "/metrics", "/nowhere")
    ] == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        whole.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="POST /v1/completions"):
        whole.client.images.generate(prompt="a")


def test_a_wrong_flag_is_named_with_no_traceback(folder):
    result = subprocess.run(
        [sys.executable, *command(folder / "model", "--stages=decode=3-1")],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: --stages has `decode=3-1`.")


def test_s3_keys_that_are_gone_before_the_decoder_is_free_are_computed_again(split, whole):
    blockers = [split.complete("a", ENDLESS, stream=True, max_tokens=4000) for _ in range(8)]
    until(lambda: split.metric("running_requests", stage="decode") == 8)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(draw, split, 1)
        until(lambda: split.metric("output_bytes", stage="prefill") > 0)
        replays = split.metric("replays_total")
        min(
            split.workers(), key=lambda worker: (worker.create_time(), worker.pid)
        ).kill()  # prefill's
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
    """Straight on sockets, since a client library would take longer than the server."""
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


def test_s5_ten_thousand_requests_with_a_tenth_cut_off_leak_nothing(split):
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
