import json

import psutil
import pyarrow.parquet
import pytest

import tiny


def test_it_is_called_as_trl_calls_it(project):
    chat = [{"role": "user", "content": "hi"}]
    project.set_rows([{"prompt": chat, "answer": {"is": 4}}, {"prompt": "ho", "level": 2}])
    project.set_reward(
        "import json, pathlib\n"
        "def score(trainer_state, log_metric, log_extra, **arguments):\n"
        "    with pathlib.Path(__file__).with_name('calls').open('a') as file:\n"
        "        print(json.dumps(arguments), file=file)\n"
        "    return [0, 1]"
    )
    samples = project.train("batch.samples=2", "data.shuffle=false", "reward_processes=1").samples
    calls = [json.loads(line) for line in (project.path / "calls").read_text().splitlines()]
    assert sorted(calls, key=lambda call: call["level"][0] or 0) == [
        {
            "prompts": [chat] * 2,
            "completions": [
                [{"role": "assistant", "content": s["completion"]}] for s in samples[:2]
            ],
            "completion_ids": [s["completion_ids"] for s in samples[:2]],
            "answer": [{"is": 4}] * 2,
            "level": [None] * 2,
        },
        {
            "prompts": ["ho"] * 2,
            "completions": [s["completion"] for s in samples[2:]],
            "completion_ids": [s["completion_ids"] for s in samples[2:]],
            "answer": [None] * 2,
            "level": [2] * 2,
        },
    ]


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions): return [True, False, 1, 0]",
        "import numpy\ndef score(completions): return numpy.array([1, 0, 1, 0])",
        "import torch\ndef score(completions): return torch.tensor([[1.0], [0], [1], [0]])",
        "async def score(completions, scale=1): return (scale, 0, 1, 0)",
        "import asyncio\nlimit = asyncio.Semaphore(1)\n"
        "async def one(value):\n    async with limit: return await asyncio.sleep(0, value)\n"
        "async def score(completions): return await asyncio.gather(*map(one, [1, 0, 1, 0]))",
        "from beside import score",
    ],
)
def test_forms_that_people_write(project, source):
    (project.path / "beside.py").write_text("def score(**_): return [1, 0, 1, 0]")
    project.set_reward(source)
    assert [sample["reward"] for sample in project.train().samples] == [1, 0] * 8


@pytest.mark.parametrize("settings", [[], ["max_staleness=1"], ["batch.resample=1"]], ids=" ".join)
def test_a_trl_reward_sees_the_runs_progress_and_can_log(project, settings):
    project.set_rows([{"prompt": [{"role": "user", "content": text}]} for text in "abcd"])
    project.set_reward(
        "def score(prompts, completion_ids, trainer_state, log_metric, log_extra, **_):\n"
        "    prompts[0].append('mine')\n"
        "    assert len(prompts[1]) == 1\n"
        "    log_metric('progress', trainer_state.global_step / trainer_state.max_steps)\n"
        "    log_metric('step', 7)\n"
        "    log_extra('first', [ids[0] for ids in completion_ids])\n"
        "    log_extra('reward', ['mine'] * 4)\n"
        "    return [0, 0, 0, prompts[1][0]['content'] != 'a']"
    )
    run = project.train(
        "steps=4",
        "batch.rows=2",
        "batch.updates=2",
        f"data.eval={project.path / 'rows.jsonl'}",
        *settings,
    )
    assert [(m["step"], m["progress"], m["logged/step"]) for m in run.metrics] == [
        (step + 1, step / 4, 7) for step in range(4)
    ]
    assert [evaluation["progress"] for evaluation in run.read("eval.jsonl")] == [0, 1]
    assert run.column("first") == [ids[0] for ids in run.column("completion_ids")]
    assert set(run.column("logged/reward")) == {"mine"}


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


def test_exact_match_accepts_each_answer_as_its_csv_file_spells_it(project):
    cells = ["2.0", "2", "1e3", "2.50"]
    (project.path / "rows.csv").write_text(
        "".join(f"{a},{b}\n" for a, b in [("prompt", "answer"), *zip("abcd", cells, strict=True)])
    )
    project.set_reward(
        "from rollmesh.user_code.builtin_rewards import exact_match\n"
        "def score(prompts, answer):\n"
        f"    text = {cells}['abcd'.index(prompts[0])]\n"
        "    return [exact_match(each, answer[0]) for each in (text, text, '3', '')]"
    )
    run = project.train(f"data.train={project.path / 'rows.csv'}")
    assert run.column("reward") == [1, 1, 0, 0] * 4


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
def test_faults_are_the_users_to_mend(project, source, message):
    project.set_reward(source)
    assert message in project.refusal()


def test_a_verl_file_works_on_verls_parquet(project):
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "hi"}],
        "reward_model": {"style": "rule", "ground_truth": "42"},
        "extra_info": {"index": 3},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), project.path / "verl.parquet")
    project.set_reward(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert (data_source, ground_truth, extra_info['index']) == ('sums', '42', 3)\n"
        "    return {'score': len(solution_str), 'acc': True, 'pred': 'text'}"
    )
    run = project.train(
        f"data.train={project.path / 'verl.parquet'}", f"reward={project.path / 'reward.py'}"
    )
    assert [s["reward"] for s in run.samples] == [len(s["completion"]) for s in run.samples]
    assert run.metrics[0]["reward/acc"] == 1


@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(solution_str, **given): return keep(given)",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [keep(dict(data_source=source, ground_truth=truth, extra_info=info))\n"
        "            for source, truth, info in zip(data_sources, ground_truths, extra_infos)]",
    ],
    ids=["per sample", "per batch"],
)
def test_a_verl_reward_gets_verls_values_for_absent_and_null_fields(project, source):
    fields = [{}, {"extra_info": None}, {"extra_info": {"index": None}}]
    truths = ["1", None, "3"]
    project.set_rows(
        {"prompt": "a", "data_source": "s", "reward_model": {"ground_truth": truth}, **field}
        for truth, field in zip(truths, fields, strict=True)
    )
    project.set_reward(
        "import json, pathlib\n"
        "def keep(given):\n"
        "    with pathlib.Path(__file__).with_name('calls').open('a') as file:\n"
        "        print(json.dumps(given), file=file)\n"
        f"    return 1\n{source}"
    )
    reward = f"reward={project.path / 'reward.py'}"
    project.train(reward, "steps=2", "batch.samples=1", "reward_processes=1")
    calls = [json.loads(line) for line in (project.path / "calls").read_text().splitlines()]
    assert len(calls) == 6
    for step in range(2):
        added = {"num_turns": 2, "rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
        added |= {f"{prefix}global_steps": step for prefix in ("", "min_", "max_")}
        for truth, info in zip(truths, [{}, {}, {"index": None}], strict=True):
            assert {"data_source": "s", "ground_truth": truth, "extra_info": info | added} in calls


def test_rows_that_are_not_verls_reach_its_form_as_extra_info(project):
    project.set_rows([{"prompt": "a", "level": 3}])
    project.set_reward(
        "def score(solution_str, extra_info): return extra_info['level'] + extra_info['num_turns']"
    )
    assert project.train().column("reward") == [5] * 4


def test_several_rewards_are_weighed_and_none_is_left_out(project):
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


def test_a_built_in_takes_its_arguments_and_needs_its_answers(project):
    run = project.train("reward={function: regex, args: {pattern: '[a-e]'}}")
    assert [s["reward"] for s in run.samples] == [
        bool({*"abcde"} & {*s["completion"]}) for s in run.samples
    ]
    assert "takes `pattern`" in project.refusal("reward=regex")
    assert "line 1 has no `answer`" in project.refusal("reward=gsm8k")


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


@pytest.mark.parametrize("settings", [["steps=50"], ["steps=1", "batch.rows=1"]])
def test_a_reward_that_always_raises_ends_the_run(project, settings):
    project.set_reward("def score(solution_str):\n    return {}['missing']")
    message = project.refusal(*settings)
    assert "line 2, in score" in message
    assert "KeyError: 'missing'" in message
    assert not (project.path / "run0/metrics.jsonl").read_text()


def test_slow_calls_run_side_by_side(project):
    # No call can return until three processes are in one.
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


def test_searching_a_chat_as_if_it_were_text_is_no_silent_zero(project):
    project.set_rows([{"prompt": [{"role": "user", "content": "hi"}]}])
    project.set_reward("def score(completions): return [float('a' in c) for c in completions]")
    assert 'Search completion[-1]["content"]' in project.refusal()
