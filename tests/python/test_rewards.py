import json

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
    samples = project.train("batch.samples=2", "data.shuffle=false").samples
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
    assert "16 samples got no reward" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(): pass", "no function `score`. The nearest is `scores`"),
        ("def score(:", "SyntaxError"),
        ("def score(completions, answer): pass", "takes `answer`"),
        ("def score(completions): return 1.0", "returned 1.0. Return a list"),
        ("def score(completions): return [1]", "each of the 4 completions"),
        ("def score(completions): return ['1'] * 4", "Return a list with a number"),
        ("def score(completions): return 1 / 0", "line 1, in score"),
        ("def score(completions): raise SystemExit(0)", "SystemExit"),
    ],
)
def test_faults_are_the_users_to_mend(project, source, message):
    project.set_reward(source)
    assert message in project.refusal()
