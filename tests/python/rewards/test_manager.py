"""How several rewards are run and combined into one score for each sample."""

import json

import pytest

import tiny


@pytest.mark.parametrize("weight", [1, 0])
def test_a_sample_is_left_out_if_any_of_its_rewards_is_not_finite(project, weight, capsys):
    project.set_rows([{"prompt": "a"}])
    project.set_reward(
        "from math import inf, nan\n"
        "def a(**_): return [-inf, inf, nan, 10**400, 1e308, 3e38, None, -1, -2]\n"
        "def b(**_): return [0, 0, 0, 0, 0, 3e38, 1, 1, 0]"
    )
    path = project.path / "reward.py"
    rewards = [{"function": f"{path}:a", "weight": weight}, {"function": f"{path}:b", "weight": 2}]
    run = project.train("batch.samples=9", f"reward={json.dumps(rewards)}")
    assert run.column("reward") == [None] * 6 + [2, 2 - weight, -2 * weight]
    assert run.column("advantage")[:6] == [0] * 6
    assert (run.metrics[0]["failed_rewards"], run.metrics[0]["unscored_samples"]) == (6, 6)
    assert "gave -inf, which is not finite" in capsys.readouterr().err


def test_an_overflowing_sum_or_one_failure_of_several_leaves_the_sample_out(project):
    project.set_rows([{"prompt": "a"}, {"prompt": "b"}])
    project.set_reward(
        "def a(**_): return [3e38, 0, 1, 2]\n"
        "def b(prompts): return [3e38, 0, 0, {'a': 0}[prompts[0]]]"
    )
    rewards = [f"{project.path / 'reward.py'}:{name}" for name in "ab"]
    run = project.train(f"reward={json.dumps(rewards)}", "data.shuffle=false")
    assert run.column("reward") == [None, 0, 1, 2] + [None] * 4
    assert run.metrics[0]["failed_rewards"] == 5


def test_a_reward_model_that_gives_nan_does_not_drop_out_of_the_sum(project):
    judge = tiny.make_classifier(tiny.make_model("llama"))
    judge.score.weight.data.fill_(float("nan"))
    judge.save_pretrained(project.path / "judge")
    tiny.make_tokenizer().save_pretrained(project.path / "judge")
    rewards = [f"{project.path / 'reward.py'}:score", {"model": str(project.path / "judge")}]
    assert "gave nan, which is not finite" in project.refusal(f"reward={json.dumps(rewards)}")


def test_rewards_are_summed_by_weight_and_a_none_is_skipped(project):
    project.set_rows([{"prompt": "a"}])
    project.set_reward("def a(**_): return [1, 0, None]\ndef b(**_): return [None, 0, None]")
    names = [f"{project.path / 'reward.py'}:{name}" for name in "ab"]
    run = project.train(
        "batch.samples=3", f"reward={json.dumps([{'function': names[0], 'weight': 2}, names[1]])}"
    )
    assert [sample["reward"] for sample in run.samples] == [2, 0, None]
    assert [s["advantage"] for s in run.samples] == pytest.approx(
        [0.707106, -0.707106, 0], abs=1e-6
    )
    assert (run.metrics[0]["reward/a"], run.metrics[0]["reward/b"]) == (0.5, 0)


def test_reward_calls_run_in_parallel_processes(project):
    # No call of this reward returns until three processes have entered it.
    project.set_reward(
        "import os, pathlib, time\n"
        "def score(**_):\n"
        "    folder = pathlib.Path(__file__).parent\n"
        "    (folder / f'{os.getpid()}.pid').touch()\n"
        "    while len(list(folder.glob('*.pid'))) < 3: time.sleep(0.01)\n"
        "    return [0, 1, 2, 3]"
    )
    assert project.train("reward_processes=3").metrics[0]["failed_rewards"] == 0
    assert len(list(project.path.glob("*.pid"))) == 3
