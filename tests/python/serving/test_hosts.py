"""Servers whose stages run on several hosts, which come and go. test_launchers.py has Ray's."""

import contextlib
import re
import shutil
import subprocess
import sys

import pytest

from hosts import Host, finish, terminate
from locations import SUPPORT
from served_llm import ENDLESS, PROMPT, adapters, draw
from servers import KEY, command, serving_on, until

MIB = 2**20


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        alpha, *others = (
            stack.enter_context(contextlib.closing(Host(name, f"10.77.0.{number}", tmp_path, "")))
            for number, name in enumerate(("alpha", "beta", "gamma"), 1)
        )
        for other in others:
            alpha.connect(other, bridged=True)
        yield alpha, *others


def read_tokens(stream, count=None):
    chunks = stream if count is None else (next(stream) for _ in range(count))
    return [token for chunk in chunks for token in chunk.choices[0].token_ids]


def test_a_split_model_answers_like_a_local_one_through_the_loss_of_a_worker_and_a_host(
    folder, whole, hosts
):
    alpha, beta, gamma = hosts
    expected = [draw(whole, seed) for seed in range(3)]
    long = {"seed": 1, "max_tokens": 1500}
    tokens = whole.complete(PROMPT, ENDLESS, **long).choices[0].token_ids
    for host in beta, gamma:
        host.hide(folder)
    # The KV cache goes from alpha to both ranks of decode, whose pipeline spans two hosts.
    flags = ("--stages=prefill=1,decode=1:pp=2", "--worker-timeout=3", *adapters(folder))
    serve = (sys.executable, *command(folder / "model", *flags))
    # A host list is only another way to give a process its rank, so the two can be mixed.
    on_beta = beta.start(*serve, ROLLMESH_HOSTS=f"{alpha.address},{beta.address},{alpha.address}")
    job = {"MASTER_ADDR": alpha.address, "WORLD_SIZE": 3}
    on_alpha = alpha.start(*serve, RANK=2, **job)
    with serving_on(alpha, *serve, RANK=0, **job) as server:
        assert [draw(server, seed) for seed in range(3)] == expected
        assert server.metric("stage_seconds_sum", stage="decode", phase="transfer") > 0

        stream = server.complete(PROMPT, ENDLESS, stream=True, **long)
        found = read_tokens(stream, 3)
        beta.workers()[0].kill()
        until(lambda: server.metric("replays_total") == 1 and server.metric("replicas") == 2)
        beta.run("ip", "link", "set", "wire1", "down")
        # Gamma asks for the rank before the server has noticed that beta is gone.
        on_gamma = gamma.start(*serve, RANK=1, **job)
        assert found + read_tokens(stream) == tokens
        assert server.metric("replays_total") == 2
        assert "--worker-timeout sets that limit" in server.log()
        assert re.search(r"`decode` is ready on worker 1 \(process \d+ on gamma", server.log())
        assert [draw(server, seed) for seed in range(3)] == expected
        server.await_rest()

        # A scheduler signals every process. The workers then stay while a request is open.
        with server.connect() as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 15\r\n"
                + f"Authorization: Bearer {KEY}\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            assert client.recv(100).startswith(b"HTTP/1.1 100")
            for process in on_alpha, on_gamma, server.process:
                terminate(process)
            with pytest.raises(subprocess.TimeoutExpired):
                on_gamma.wait(3)
            client.sendall(b'{"prompt": "a"}')
            assert client.recv(100).startswith(b"HTTP/1.1 200")
        for process in server.process, on_alpha, on_gamma:
            assert finish(process) == ""
    assert "did not answer within 3 s" in finish(on_beta, 1)


def test_a_pipeline_needs_its_file_on_each_host_and_outlives_a_host_that_leaves(tmp_path, hosts):
    alpha, beta, gamma = hosts
    (tmp_path / "code").mkdir()
    shutil.copy(SUPPORT / "probe.py", tmp_path / "code")
    gamma.hide(tmp_path / "code")
    serve = (sys.executable, *command("code/probe.py:pipeline"))
    job = {"MASTER_ADDR": alpha.address, "WORLD_SIZE": 2}
    on_beta = beta.start(*serve, RANK=1, **job)
    with serving_on(alpha, *serve, RANK=0, **job) as server:
        assert server.result(server.submit(bytes=8 * MIB, value=9)).json()["seen"] == [9]

        terminate(on_beta)
        # Gamma reaches the server, but at first a firewall drops the connections in return.
        firewall = ("ipproto", "tcp", "sport", "20000-20099", "blackhole")
        gamma.run("ip", "rule", "add", *firewall)
        gamma.start(*serve, RANK=1, UCX_TCP_PORT_RANGE="20000-20099", **job)
        finish(on_beta)
        until(lambda: gamma.address in alpha.run("ss", "--tcp", "--numeric", "state", "syn-sent"))
        alpha.workers()[0].kill()
        until(lambda: server.log().count("`maker` is ready") == 2)
        gamma.run("ip", "rule", "delete", *firewall)
        until(lambda: server.http.get("/health").status_code == 503)
        response = server.result(server.submit())
        assert response.status_code == 503
        message = response.json()["error"]["message"]
        assert re.search(r"on gamma\).* names code/probe.py, but there is no such file", message)
        assert "its host needs the same files" in message

        gamma.run("umount", tmp_path / "code")
        until(lambda: server.metric("replicas") == 2)
        task = server.submit(bytes=8 * MIB, value=4)
        assert server.result(task).json()["seen"] == [4]
