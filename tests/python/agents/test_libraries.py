"""Environments that are written for OpenEnv or for verifiers train unchanged."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import chats
from rollmesh import InputError
from rollmesh.user_code.loading import load_function
from rollmesh.user_code.protocol import LibraryAgent
from step_checks import LARGE_STEP, assert_gradient_of_autograd
from thinkers import use_thinker

# Importing these two would take seconds, and verifiers would take over this process's signals.
OPENENV = Path(chats.__file__).with_name("openenv_games.py")
VERIFIERS = OPENENV.with_name("verifiers_games.py")
SETTINGS = ("batch={rows: 2, samples: 4}", "sampling.max_new_tokens=80", LARGE_STEP)
TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
TASKSET = """
import verifiers.v1 as vf

class Letters(vf.Taskset[vf.Task, vf.TasksetConfig]):
    def load(self):
        rows = (vf.TaskData(idx=at, prompt=text) for at, text in enumerate("ab"))
        return [vf.Task(row, self.config.task) for row in rows]

__all__ = ["Letters"]
"""


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")


def train(project, agent, *settings):
    """Checks that each episode is one sequence, which is trained exactly."""
    run = project.train(*SETTINGS, "reward=null", f"agent={json.dumps(agent)}", *settings)
    metrics = next(each for each in run.metrics if "logprob_gap" in each)
    assert (metrics["logprob_gap"], metrics["failed_episodes"]) == (0, 0)
    assert metrics["grad_norm"] > 0
    assert run.column("sequence") == [0] * 8
    return run


def list_contents(sample, role):
    return [each["content"] for each in sample["messages"] if each["role"] == role]


def walk(project, agent):
    """Checks each episode against the rules of `Walk`, and returns the moves of each."""
    chats.save_model(project.path / "model", chats.make_tokenizer("byte-level", TEMPLATE))
    project.set_rows([{"prompt": "Walk.", "start": start, "unused": 0} for start in (0, 10)])
    episodes = []
    for sample in train(project, agent | {"max_calls": 3}).samples:
        first, *shown = list_contents(sample, "user")
        at = start = 10 * sample["row"]
        assert first.startswith("Walk.\n\nAnswer each observation")
        assert first.endswith(f'\n\n{{"at": {start}}}')
        episodes.append([json.loads(text)["by"] for text in list_contents(sample, "assistant")])
        for by, text in zip(episodes[-1], [*shown, None], strict=True):
            at += by % 3
            assert text in (
                None,
                f'{{"at": {at}}}' if by < 3 else '{"error": "The action is not valid."}',
            )
        assert sample["reward"] == at - start
    assert any(3 in moves[:-1] for moves in episodes)
    return episodes


def test_an_openenv_class_is_played_until_the_limit_on_calls(project):
    episodes = walk(project, {"openenv": f"{OPENENV}:Walk", "args": {"moves": 9}})
    assert set(map(len, episodes)) == {3}


def test_episodes_take_turns_on_an_openenv_server_with_one_session(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        server = subprocess.Popen([sys.executable, OPENENV, str(descriptor)], pass_fds=[descriptor])
    with server:
        try:
            episodes = walk(project, {"openenv": url})
        finally:
            server.kill()
    assert [len(moves) for moves in episodes] == [2 + (3 in moves[:2]) for moves in episodes]


def test_the_tools_of_an_openenv_class_are_the_models(project, thinker):
    use_thinker(project, thinker)
    reward = f"reward={project.path / 'reward.py'}:score"
    run = train(project, {"openenv": f"{OPENENV}:Adder"}, reward)
    calls = [each["messages"][1].get("tool_calls") for each in run.samples]
    assert sum(map(bool, calls)) > 4
    for sample, made in zip(run.samples, calls, strict=True):
        assert list_contents(sample, "user") == [str(sample["row"] + 1)]
        if made:
            a = made[0]["function"]["arguments"]["a"]
            assert (list_contents(sample, "tool"), len(sample["calls"])) == ([str(a + 1)], 2)
            assert sample["rewards"]["agent"] == a
    assert_gradient_of_autograd(project, run, known_ids=project.model.config.vocab_size)


def score_of(sample):
    last = sample["messages"][-1]
    return sample["row"] + 1 + len(last["content"] + last.get("reasoning_content", ""))


def test_a_verifiers_tool_environment_brings_its_rows_tools_and_rubric(project, thinker):
    use_thinker(project, thinker)
    data = "data={train: null, eval: 'verifiers:eval'}"
    run = train(project, {"verifiers": str(VERIFIERS)}, data)
    assert sum(len(sample["calls"]) == 2 for sample in run.samples) > 4
    assert run.column("reward") == [score_of(sample) / 2 for sample in run.samples]
    metrics = next(each for each in run.metrics if "reward" in each)
    assert metrics["reward/rubric/score"] == pytest.approx(2 * metrics["reward"])
    assert {each["messages"][0]["content"] for each in run.read("eval_samples.jsonl")} == {"2"}


def test_a_verifiers_environment_samples_as_it_asks_and_is_scored_at_a_limit(project, thinker):
    use_thinker(project, thinker)
    agent = {"verifiers": str(VERIFIERS), "args": {"has_tools": False}, "max_calls": 2}
    run = train(project, agent, "data.train=verifiers:train")
    for calls in run.column("calls"):
        assert [call["temperature"] for call in calls] == [1.25, 1.25]


def test_a_taskset_gives_its_rows_and_gets_no_shell_by_default(monkeypatch, tmp_path):
    (path := tmp_path / "two_tasks.py").write_text(TASKSET)
    monkeypatch.syspath_prepend(tmp_path)
    agent = load_function("agent", LibraryAgent("verifiers", str(path), {}))
    assert agent.list_rows("train") == [{"task": 0, "prompt": "a"}, {"task": 1, "prompt": "b"}]
    role = agent._config.agent
    assert (role.harness.id, role.runtime.type) == ("null", "subprocess")
    with_shell = {"agent": {"harness": {"id": "bash"}}}
    with pytest.raises(InputError, match="runs code that the model writes"):
        load_function("agent", LibraryAgent("verifiers", str(path), with_shell))


@pytest.mark.parametrize("library", ["openenv", "verifiers"])
def test_a_missing_library_names_its_extra(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"\.\[{library}\]"):
        load_function("agent", LibraryAgent(library, "game.py", {}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py", "no such file"),
        ("owner/no-such-game@1.0", "no module no_such_game"),
        ("json.py", "another module is called json"),
        ("empty_game.py", "has no `load_environment`"),
    ],
)
def test_a_verifiers_environment_that_is_not_there_is_refused(monkeypatch, tmp_path, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for file in ("json.py", "empty_game.py"):
        (tmp_path / file).touch()
    with pytest.raises(InputError, match=message):
        load_function("agent", LibraryAgent("verifiers", name, {}))
