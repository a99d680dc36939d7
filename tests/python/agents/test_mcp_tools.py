"""Tools that come from an MCP server."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest

import mcp_server
from pools import is_alive, read_pids
from rollmesh import InputError
from rollmesh.agents.tools import Tools
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.algorithms.inputs import open_pool
from thinkers import use_thinker

SERVER = mcp_server.__file__


@pytest.fixture(autouse=True)
def recorded_pids(monkeypatch, tmp_path):
    monkeypatch.setenv("MCP_PIDS", str(tmp_path / "pids"))


@contextlib.contextmanager
def open_tools(project, *entries):
    recipe = load_recipe(project.recipe, [f"tools={json.dumps(entries)}", "reward_processes=0"])
    with open_pool(recipe, "tool") as pool:
        yield Tools(recipe, pool, print)


def call(tools, name, **arguments):
    (running,) = tools.start([{"function": {"name": name, "arguments": arguments}}], None)
    while running.poll() is None:
        tools.pool.poll(0.1)
    return tools.read(running).text


def test_a_servers_tool_trains_and_the_server_ends_with_the_run(project, thinker):
    use_thinker(project, thinker)
    run = project.train(
        f"tools={{mcp: {SERVER}, only: add}}",
        "reward_processes=1",
        "batch.rows=2",
        "sampling={max_new_tokens: 120, temperature: 0.5}",
    )
    for sample in run.samples:
        assert sample["prompt"].startswith("<open>tools\nadd</s>")
        first, reply, _ = sample["messages"]
        assert reply["content"] == str(first["tool_calls"][0]["function"]["arguments"]["a"] + 1)
    assert run.metrics[0]["logprob_gap"] == 0
    assert run.metrics[0]["grad_norm"] > 0
    assert not any(map(is_alive, read_pids(project.path)))


def test_the_model_is_told_of_failures_and_a_dead_server_is_started_again(project):
    with open_tools(project, {"mcp": [sys.executable, SERVER]}) as tools:
        assert [each["function"]["name"] for each in tools.schemas] == ["add", "draw", "crash"]
        assert tools.schemas[0]["function"]["description"] == "Adds one."
        assert tools.schemas[0]["function"]["parameters"]["required"] == ["a"]
        assert call(tools, "draw") == "[image]"
        assert "should be a valid integer" in call(tools, "add", a="many")
        assert call(tools, "crash").startswith("error: ")
        assert call(tools, "add", a=4) == "5"
    assert [is_alive(pid) for pid in read_pids(project.path)] == [False, False]


def test_a_server_is_reached_by_its_url_until_it_dies(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        server = subprocess.Popen([sys.executable, SERVER, str(descriptor)], pass_fds=[descriptor])
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        for entries, message in (
            ([{"mcp": url, "only": "ad"}], "has no tool `ad`.*add"),
            ([{"mcp": url}, {"mcp": url, "only": "add"}], "are called add.*`only`"),
        ):
            with pytest.raises(InputError, match=message), open_tools(project, *entries):
                pass
        tools = stack.enter_context(open_tools(project, {"mcp": url}))
        assert call(tools, "add", a=1) == "2"
        server.kill()
        server.wait()
        for _ in range(2):
            assert call(tools, "add", a=1).startswith(("error: ConnectionError", "error: cannot"))


@pytest.mark.parametrize(
    ("server", "cause"),
    [("missing.py", "no such file"), ("server --stdio", "No such file"), (["true"], "closed")],
)
def test_a_server_that_cannot_be_started_is_refused(project, server, cause):
    message = f"MCP server .* cannot be reached .*{cause}"
    with pytest.raises(InputError, match=message), open_tools(project, {"mcp": server}):
        pass


def test_a_missing_library_names_its_extra(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InputError, match=r"\.\[mcp\]"), open_tools(project, {"mcp": SERVER}):
        pass
