"""Reward functions get the arguments that TRL and verl pass, and return what those accept."""

import json

import pyarrow.parquet
import pytest


@pytest.mark.quick
def test_a_reward_gets_the_arguments_that_trl_passes(project):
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
def test_a_reward_may_be_async_or_imported_and_return_any_sequence(project, source):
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


def test_a_verl_reward_gets_the_columns_of_plain_rows_as_extra_info(project):
    project.set_rows([{"prompt": "a", "level": 3}])
    project.set_reward(
        "def score(solution_str, extra_info): return extra_info['level'] + extra_info['num_turns']"
    )
    assert project.train().column("reward") == [5] * 4


def test_a_built_in_takes_its_arguments_and_needs_its_answers(project):
    run = project.train("reward={function: regex, args: {pattern: '[a-e]'}}")
    assert [s["reward"] for s in run.samples] == [
        bool({*"abcde"} & {*s["completion"]}) for s in run.samples
    ]
    assert "takes `pattern`" in project.refusal("reward=regex")
    assert "line 1 has no `answer`" in project.refusal("reward=gsm8k")


def test_searching_a_chat_as_if_it_were_text_is_an_error(project):
    project.set_rows([{"prompt": [{"role": "user", "content": "hi"}]}])
    project.set_reward("def score(completions): return [float('a' in c) for c in completions]")
    assert 'Search completion[-1]["content"]' in project.refusal()
