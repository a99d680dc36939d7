"""Whatever some clients do, the server goes on serving the others."""

import contextlib
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import tiny
from servers import serving, until

FILES = 1024
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.make_model("llama3", max_position_embeddings=1024).save_pretrained(path)
    tiny.make_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def server(model_folder):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))

    with serving(model_folder, "--dtype=bfloat16", preexec_fn=limit_files) as started:
        yield started


@pytest.fixture(scope="module")
def on_aten(model_folder):
    with serving(model_folder, "--dtype=bfloat16", "--kernels=reference") as started:
        yield started


def test_silent_connections_time_out_while_others_are_served(server):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    before = server.log()
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(server.connect()) for _ in range(FILES + 76)]
        for client in silent[::2]:
            client.sendall(b"GET /health HTTP/1.1\r\nHost:")
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert server.complete("abc", ENDLESS, max_tokens=3).usage.completion_tokens == 3
        silent[-1].setblocking(False)
        # This connection is still open, so the requests above did not wait for its time-out.
        with pytest.raises(BlockingIOError):
            silent[-1].recv(1)
        silent[-1].settimeout(60)
        for client in silent:
            with contextlib.suppress(ConnectionResetError):
                assert client.recv(1) == b""
    (line,) = server.log().removeprefix(before).splitlines()
    assert "silent or too slow" in line


def test_a_flood_of_malformed_requests_is_one_line_of_the_log(server):
    before = server.log()
    for _ in range(20):
        with server.connect() as client:
            client.sendall(b"\x16\x03\x01 hello\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 400"
    assert len(server.log().removeprefix(before).splitlines()) == 1


@pytest.mark.parametrize(("stream", "tokens"), [(False, 200), (True, 30)])
def test_many_log_probabilities_do_not_hold_up_health_checks(server, stream, tokens):
    body = {
        "messages": [{"role": "user", "content": "abc"}],
        "n": 128,
        "max_tokens": tokens,
        "logprobs": True,
        "top_logprobs": 20,
        "stream": stream,
    }
    response, delay = server.worst_health_delay(
        lambda: server.http.post("/v1/chat/completions", json=body | ENDLESS)
    )
    assert delay < 1
    assert response.content.count(b'"logprob":') == 128 * tokens * 21


def test_a_backlog_of_tokens_does_not_hold_up_health_checks(server):
    body = {"prompt": "abc", "n": 128, "max_tokens": 500, "logprobs": 20}
    (worker,) = server.workers()
    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.http.post, "/v1/completions", json=body | ENDLESS)
        until(lambda: server.metric("kv_pages") or response.done())
        # The worker finishes the answer while the server is stopped, as if it had lost its core.
        server.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: worker.cpu_percent(interval=0.3) == 0)
        finally:
            server.process.send_signal(signal.SIGCONT)
        response, delay = server.worst_health_delay(response.result)
    assert delay < 1
    assert b'"completion_tokens": 64000' in response.content


def test_large_bodies_do_not_hold_up_health_checks(server):
    message = '{"role": "user", "content": "abc"}'
    requests = [
        ("completions", '{"prompt": [' + "[]," * 5 * 10**6 + "[]]}", 413),
        ("completions", '{"prompt": [' + "[]," * 5 * 10**5 + "[]]}", 400),
        ("completions", '{"prompt": [' + "1," * 2 * 10**6 + "1]}", 400),
        ("completions", '{"prompt": "' + "abc " * 4 * 10**6 + '"}', 400),
        ("chat/completions", f'{{"messages": [{f"{message}," * 10**5}{message}]}}', 400),
    ]

    def send(request):
        return server.http.post(f"/v1/{request[0]}", content=request[1].encode()).status_code

    def measure_share():
        """Returns the longest delay, as a share of the CPU time that all the bodies take."""
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        with ThreadPoolExecutor(len(requests)) as pool:
            statuses, delay = server.worst_health_delay(lambda: list(pool.map(send, requests)))
        assert statuses == [status for _, _, status in requests]
        return delay / (sum(process.cpu_times()[:2]) - before)

    # On a busy machine, the event loop may lose its core while the bodies' thread keeps one. That
    # lengthens one trial, whereas a long call that holds the GIL lengthens all of them.
    assert any(measure_share() < 0.5 for _ in range(3))


@pytest.mark.parametrize("name", ["server", "on_aten"])
def test_no_sampling_setting_kills_a_bfloat16_replica(request, name):
    server = request.getfixturevalue(name)

    def draw(**fields):
        body = {"prompt": "abc", "max_tokens": 12, "n": 2, "return_token_ids": True}
        response = server.http.post("/v1/completions", json=body | ENDLESS | fields)
        assert response.status_code == 200, (fields, response.text)
        return response.json()["choices"][0]

    assert draw(logit_bias={7: 100})["token_ids"] == [7] * 12
    for penalty in ("presence_penalty", "frequency_penalty"):
        plain, penalised = (draw(temperature=0, **{penalty: each})["token_ids"] for each in (-2, 2))
        assert len(set(penalised)) > len(set(plain))

    # A bias that is the same for all ids changes nothing, though bfloat16 has steps of 0.5 at 100.
    plain, shifted = (
        draw(seed=1, logprobs=0, logit_bias=dict.fromkeys(range(tiny.VOCABULARY), bias))["logprobs"]
        for bias in (0, 100)
    )
    assert shifted["token_logprobs"] == pytest.approx(plain["token_logprobs"], abs=1e-4)

    extremes = [
        {"temperature": temperature, "logprobs": 20} | truncation | bias
        for temperature in (0, 1e-5, 100)
        for truncation in ({}, {"top_p": 5e-324}, {"top_k": 2**24, "top_p": 1 - 1e-16})
        for bias in ({}, {"logit_bias": {tiny.VOCABULARY - 1: 100}, "frequency_penalty": -2})
    ]
    extremes += [{"seed": -(2**63), "stop": ["\0", "a" * 256]}, {"n": 128, "max_tokens": 1}]
    with ThreadPoolExecutor(len(extremes)) as pool:
        list(pool.map(lambda fields: draw(**fields), extremes))
    assert server.metric("lost_replicas_total") == 0
