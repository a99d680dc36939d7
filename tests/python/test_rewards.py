import json

import psutil
import pyarrow.parquet
import pytest


def test_it_is_called_as_trl_calls_it(project):
    chat = [{"role": "user", "content": "hi"}]
    project.set_rows([{"prompt": chat, "answer": {"is": 4}}, {"prompt": "ho", "level": 2}])
    project.set_reward(
        "import json, pathlib\n"
        "def score(**arguments):\n"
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


def test_a_step_with_no_reward_at_all_warns_and_changes_nothing(project, capsys):
    project.set_reward("def score(completions): return [None] * 4")
    metrics = project.train().metrics[0]
    assert (metrics["reward"], metrics["loss"], metrics["grad_norm"]) == (None, 0, 0)
    assert "100% of recent samples got no reward" in capsys.readouterr().err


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
        "    assert (data_source, ground_truth, extra_info) == ('sums', '42', {'index': 3})\n"
        "    return {'score': len(solution_str), 'acc': True, 'pred': 'text'}"
    )
    run = project.train(
        f"data.train={project.path / 'verl.parquet'}", f"reward={project.path / 'reward.py'}"
    )
    assert [s["reward"] for s in run.samples] == [len(s["completion"]) for s in run.samples]
    assert run.metrics[0]["reward/acc"] == 1


def test_m5_several_rewards_are_weighed_and_none_is_left_out(project):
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
def test_w6_a_row_that_hangs_or_kills_its_process_is_counted(project, fault, capsys):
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
def test_w7_a_reward_that_always_raises_ends_the_run(project, settings):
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
