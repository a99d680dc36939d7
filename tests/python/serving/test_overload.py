"""Whatever some clients do, the server goes on serving the others."""

import asyncio
import base64
import contextlib
import json
import resource
import socket
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest
import torch
import uvicorn
from uvicorn.server import ServerState

import tiny
from rollmesh.serving import connections
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.http import RequestMiddleware
from rollmesh.serving.responses import DataUrl, respond, write_json
from servers import serving

FILES = 1024
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.make_model("llama3", max_position_embeddings=1024).save_pretrained(path)
    tiny.make_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def server(model):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))

    with serving(model, "--dtype=bfloat16", preexec_fn=limit_files) as started:
        yield started


@pytest.fixture(scope="module")
def on_aten(model):
    with serving(model, "--dtype=bfloat16", "--kernels=reference") as started:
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
        with pytest.raises(BlockingIOError):  # so they did not wait for its time-out
            silent[-1].recv(1)
        silent[-1].settimeout(60)
        for client in silent:
            with contextlib.suppress(ConnectionResetError):
                assert client.recv(1) == b""
    (line,) = server.log().removeprefix(before).splitlines()
    assert "silent or too slow" in line


def test_a_flood_of_nonsense_is_one_line_of_the_log(server):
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

    with ThreadPoolExecutor(len(requests)) as pool:
        statuses, delay = server.worst_health_delay(lambda: list(pool.map(send, requests)))
    assert delay < 1
    assert statuses == [status for _, _, status in requests]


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


def test_json_that_is_written_in_blocks_is_the_same_json():
    data, text = bytes(range(256)) * 1000, 'naïve "🦊"\n' * 20_000
    plain = {"text": text, "mixed": [1, [], {}, None, "a", [0.5] * 5000], "": list(range(5000))}
    tensors = [torch.rand(shape) for shape in ([], [0, 3], [5000], [3, 3000], [700, 2, 3])]
    value = plain | {"lazy": iter(range(50)), "none": iter([]), "tensors": tensors, "bytes": data}
    encoded = base64.b64encode(data).decode()
    assert json.loads(b"".join(write_json(value | {"url": DataUrl("a/b", data)}))) == plain | {
        "lazy": list(range(50)),
        "none": [],
        "tensors": [tensor.tolist() for tensor in tensors],
        "bytes": encoded,
        "url": f"data:a/b;base64,{encoded}",
    }


class Front:
    """The server's handling of connections in this process, on a clock that the test moves."""

    def __init__(self, monkeypatch, most):
        self._ahead = 0
        clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + self._ahead)
        monkeypatch.setattr(connections, "time", clock)
        middleware = RequestMiddleware(self._answer, None, 1000, mock.Mock(), TimeSlicer())
        config = uvicorn.Config(middleware, lifespan="off", ws="none", log_config=None)
        self._connections = connections.Connections(config, ServerState(), most)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._acceptor = asyncio.create_task(self._connections.accept(self._listener))
        self.running = 0

    async def _answer(self, scope, receive, send):
        self.running += 1
        try:
            if scope["path"] == "/slow":
                await asyncio.Event().wait()
            await respond(bytes(2**26) if scope["path"] == "/large" else {})(scope, receive, send)
        finally:
            self.running -= 1

    async def send(self, path, headers="\r\n"):
        reader, self.writer = await asyncio.open_connection(*self._listener.getsockname())
        self.writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\n{headers}".encode())
        reader.writer = self.writer  # which closes the connection once it is dropped
        await asyncio.sleep(0.05)
        return reader

    async def advance(self, seconds):
        self._ahead += seconds
        self._connections.close_overdue()
        await asyncio.sleep(0.05)


def test_each_wait_for_a_client_has_its_time_out_and_a_slow_answer_has_none(monkeypatch):
    async def run():
        front = Front(monkeypatch, most=100)
        slow_body = await front.send("/", "Content-Length: 9\r\n\r\nabc")
        pipelined = await front.send("/", "\r\nGET /slow HTTP/1.1\r\nHost: x\r\n\r\n")
        second_headers = await front.send("/")
        for reader in (pipelined, second_headers):
            await reader.readuntil(b"{}")
        front.writer.write(b"GET / HT")
        await front.send("/large")
        await asyncio.sleep(1)
        await front.advance(30)
        assert (front.running, second_headers.at_eof()) == (2, False)
        await front.advance(60)
        assert (front.running, second_headers.at_eof(), slow_body.at_eof()) == (1, True, False)
        await front.advance(3600)
        assert (front.running, slow_body.at_eof(), pipelined.at_eof()) == (1, True, False)

    asyncio.run(run())


def test_requests_leave_connections_for_health_checks_and_are_never_evicted(monkeypatch):
    async def run():
        front = Front(monkeypatch, most=8)
        busy = [await front.send("/slow") for _ in range(7)]
        assert await (await front.send("/")).readline() == b"HTTP/1.1 429 Too Many Requests\r\n"
        await front.send("/health", "Content-Length: 9\r\n\r\n")
        assert await (await front.send("/health")).readline() == b"HTTP/1.1 200 OK\r\n"
        assert (front.running, any(reader.at_eof() for reader in busy)) == (7, False)

    asyncio.run(asyncio.wait_for(run(), 60))
