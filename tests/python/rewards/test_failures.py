"""A reward that fails for some rows is counted, and one that never works ends the run."""

import json

import psutil
import pytest


def test_a_step_with_no_reward_at_all_warns_and_changes_nothing(project, capsys):
    project.set_reward(
        "def score(trainer_state): return [None if trainer_state.global_step else 1] * 4"
    )
    metrics = project.train("steps=2", "batch.rows=5").metrics[1]
    assert (metrics["reward"], metrics["loss"], metrics["grad_norm"]) == (None, 0, 0)
    assert "50% of recent samples got no reward" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [["steps=1"], ["steps=1000", "sampling.max_new_tokens=1"]])
def test_a_reward_that_never_gives_a_number_ends_the_run(project, settings):
    project.set_reward("def score(**_): return [None] * 4\ndef watched(**_): return [1] * 4")
    path = project.path / "reward.py"
    rewards = [f"{path}:score", {"function": f"{path}:watched", "weight": 0}]
    for reward in (rewards[0], rewards):
        message = project.refusal(f"reward={json.dumps(reward)}", *settings)
        assert f"only None from reward {path}:score." in message
    assert not list(project.path.glob("run*/model"))


def test_an_outage_changes_no_result_or_else_ends_the_run(project, monkeypatch, capsys):
    source = (
        "import itertools\n"
        "calls = itertools.count()\n"
        "def score(completion_ids):\n"
        "    if next(calls) in %s: raise ConnectionError('refused')\n"
        "    return [sum(ids) %% 7 for ids in completion_ids]"
    )
    settings = "steps=3", "reward_processes=1"
    unbroken = project.train(*settings)
    project.set_reward(source % "range(5, 12)")
    assert project.train(*settings).samples == unbroken.samples
    assert "is down" in capsys.readouterr().err
    monkeypatch.setattr("rollmesh.rewards.functions._OUTAGE_SECONDS", 0.2)
    project.set_reward(source % "range(5, 1000000)")
    assert "ConnectionError: refused" in project.refusal(*settings)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(): pass", "no function `score`. The nearest is `scores`"),
        ("def score(:", "SyntaxError"),
        ("def score(completions, answer): pass", "takes `answer`"),
        ("def score(completions): return 1.0", "returned 1.0. Return a list"),
        ("def score(completions): return [1]", "each of the 4 completions"),
        ("def score(completions): return ['1'] * 4", "Give a number, None"),
        ("def score(completions): return 1 / 0", "line 1, in score"),
        ("def score(completions): raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_broken_reward_function_is_an_input_error(project, source, message):
    project.set_reward(source)
    assert message in project.refusal()


@pytest.mark.parametrize(
    "fault", ["while True: pass", "os._exit(1)", "os.kill(os.getpid(), 11)", "1 / 0"]
)
def test_a_row_that_hangs_or_kills_its_process_is_counted(project, fault, capsys):
    project.set_reward(
        "import os, signal\n"
        "def score(prompts, **_):\n"
        "    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # works on a main thread only\n"
        f"    if prompts[0] == 'a':\n        {fault}\n"
        "    return [0, 1, 2, 3]"
    )
    before = psutil.Process().children(recursive=True)
    run = project.train("steps=2", "batch.rows=5", "reward.timeout=1.5")
    assert [(step["failed_rewards"], step["unscored_samples"]) for step in run.metrics] == [
        (4, 4)
    ] * 2
    assert {sample["row"] for sample in run.samples if sample["reward"] is None} == {0}
    assert "rows.jsonl, line 1" in capsys.readouterr().err
    assert psutil.Process().children(recursive=True) == before


def test_any_number_of_failed_rows_is_tolerated_if_others_between_them_work(project):
    project.set_rows([{"prompt": prompt} for prompt in "ab" * 70])
    project.set_reward("def score(prompts): return [{'a': 1, 'b': float('nan')}[prompts[0]]] * 4")
    run = project.train("epochs=1", "batch.rows=35", "sampling.max_new_tokens=1")
    assert sum(step["failed_rewards"] for step in run.metrics) == 70 * 4


@pytest.mark.parametrize("settings", [["steps=50"], ["steps=1", "batch.rows=1"]])
def test_a_reward_that_always_raises_ends_the_run(project, settings):
    project.set_reward("def score(solution_str):\n    return {}['missing']")
    message = project.refusal(*settings)
    assert "line 2, in score" in message
    assert "KeyError: 'missing'" in message
    assert not (project.path / "run0/metrics.jsonl").read_text()
