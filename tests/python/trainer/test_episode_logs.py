"""Episodes as conversations: in samples.jsonl, in the report, and in tables and counts."""

import json
import shutil
import statistics
import subprocess

import pytest

import tiny
from locations import SUPPORT
from projects import Project
from rollmesh.trainer.callbacks import RunState
from rollmesh.trainer.loggers import MetricsLogger
from rollmesh.trl.logs import MetricNames
from stored_runs import read_data, report, store_run

AGENT = """
import httpx

async def run(kind, base_url, api_key, model):
    async def post(route, **body):
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {api_key}"}) as client:
            body |= {"model": model, "max_tokens": 4, "ignore_eos": True}
            return (await client.post(f"{base_url}/{route}", json=body, timeout=None)).json()

    async def chat(*messages):
        return (await post("chat/completions", messages=messages))["choices"][0]["message"]

    if kind == "fails":
        raise ValueError("no")
    if kind == "text":
        first = (await post("completions", prompt="one"))["choices"][0]["text"]
        await post("completions", prompt=f"one{first} two")
        return len(first)
    question = {"role": "user", "content": "one", "sampled": True}
    first = await chat(question)
    await chat(question, first, {"role": "user", "content": "two"})
    last = await chat(question, first, {"role": "user", "content": "three"})
    return sum(map(ord, last["content"] or "")) % 7
"""
MARKUP = "</script><img src=x onerror=alert(1)>"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": MARKUP}}}
QUESTION = {"role": "user", "content": "1 + 1?"}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [CALL]}
REPLY = {"role": "tool", "content": "2"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("agent"))
    project.set_agent(AGENT)
    project.set_rows([{"kind": kind} for kind in ("branches", "text", "fails")])
    return project.train("batch={rows: 3, samples: 2}", "data.shuffle=false")


def sampled(message):
    return message | {"sampled": True}


def say(text):
    return sampled({"role": "assistant", "content": text})


def make_sequence(number, messages, sample=0, **keys):
    """Returns an agent's line, in which each sampled message has two tokens."""
    count = sum("sampled" in each for each in messages)
    return {
        "step": 1, "row": 0, "sample": sample, "sequence": number, "prompt": "p",
        "completion": f"text {number}", "completion_ids": [5] * 3 * count, "finish": "stop",
        "reward": 1, "advantage": 1, "mask": [True, True, False] * count, "messages": messages,
        "calls": [{"start": 3 * at, "end": 3 * at + 2, "temperature": 0.5} for at in range(count)],
    } | keys  # fmt: skip


BRANCHES = [
    make_sequence(0, [QUESTION, sampled(CALLING), REPLY, say(MARKUP)]),
    make_sequence(1, [QUESTION, CALLING, REPLY, say("two")], advantage=4, finish="length"),
    make_sequence(0, [QUESTION, say("three")], sample=1, reward=0, advantage=-1),
]


def report_samples(tmp_path, samples):
    (stored,) = report(store_run(tmp_path / "a", metrics=[{"step": 1}], samples=samples))["runs"]
    (group,) = stored["samples"][0]["groups"]
    return group["samples"]


def test_a_line_marks_the_messages_and_the_tokens_of_its_own_calls(run):
    keys = sorted((each["row"], each["sample"], each["sequence"]) for each in run.samples)
    assert keys == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 1, 0)]
    tokenizer = tiny.make_tokenizer()
    for line in run.samples:
        spans = [range(call["start"], call["end"]) for call in line["calls"]]
        assert [at for span in spans for at in span] == [
            at for at, is_trained in enumerate(line["mask"]) if is_trained
        ]
        answers = [[line["completion_ids"][at] for at in span] for span in spans]
        assert [each["content"].strip() for each in line["messages"] if "sampled" in each] == [
            tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in answers
        ]
        assert [each["role"] for each in line["messages"]] == ["user", "assistant"] * 2


def test_a_continued_text_prompt_shows_only_what_it_adds(run):
    prompts = [[m["content"] for m in each["messages"][::2]] for each in run.samples if each["row"]]
    assert prompts == [["one", " two"]] * 2


def test_the_report_counts_each_episode_once_and_failed_ones_too(run):
    (stored,) = read_data(run.path / "report.html")["runs"]
    assert [len(group["samples"]) for group in stored["samples"][0]["groups"]] == [2, 2]
    assert stored["warnings"][0]["text"].startswith(
        "33% of recent samples got no reward, and were left out. The agent raised"
    )


def test_a_table_has_a_row_for_each_episode(tmp_path):
    logged = {}
    logger = MetricsLogger(lambda _, values: logged.update(values))
    logger.on_step_end(RunState(tmp_path, 1, 1), {}, BRANCHES)
    assert logged["completions"].rows == [
        ["p", "[sequence 1]\ntext 0\n[sequence 2]\ntext 1", "length", 1, 2],
        ["p", "text 0", "stop", 0, -1],
    ]


def test_trls_logs_count_each_episode_once():
    logs = MetricNames("grpo", {"score": 1}, []).of_step({}, BRANCHES)
    assert (logs["rewards/score/mean"], logs["reward_std"]) == (0.5, statistics.stdev([1, 0]))
    assert (logs["completions/max_length"], logs["completions/max_terminated_length"]) == (6, 2)


def test_the_turns_of_a_run_with_tools_get_their_lengths_from_the_mask(tmp_path):
    line = {"step": 1, "row": 0, "prompt": "p", "completion": "c"}
    line |= {"messages": [sampled(CALLING), REPLY, say("2")], "mask": [1, 1, 1, 0, 0, 1]}
    held_out = {key: value for key, value in line.items() if key != "mask"}
    samples = report_samples(tmp_path, [line, line | {"spare": True}, held_out])
    assert [[each.get("turn") for each in sample["messages"]] for sample in samples] == [
        [{"is_trained": True, "tokens": 3}, None, {"is_trained": True, "tokens": 1}],
        [{"is_trained": False, "tokens": 3}, None, {"is_trained": False, "tokens": 1}],
        [{}, None, {}],
    ]


def test_a_long_episode_loses_its_middle_messages_and_the_middle_of_long_texts(tmp_path):
    turns = [each for at in range(50) for each in (QUESTION, say(f"{at}{'x' * 5000}{at}"))]
    (sample,) = report_samples(tmp_path, [make_sequence(0, turns)])
    texts = [each["content"] for each in sample["messages"]]
    assert 7900 < len("".join(texts)) <= 8000
    assert texts[::2] == [QUESTION["content"]] * 20
    assert [text.rpartition("x")[2] for text in texts[1::2]] == [
        str(at) for at in (*range(10), *range(40, 50))
    ]
    assert sample["messages"][20]["omitted_before"] == 60


@pytest.mark.parametrize("value", ["ACGT", 3, [1], [QUESTION]])
def test_an_older_runs_logged_columns_are_not_taken_for_a_conversation(tmp_path, value):
    line = {"step": 1, "row": 0, "prompt": "p", "completion": "c"}
    line |= dict.fromkeys(("sequence", "calls", "messages"), value)
    samples = report_samples(tmp_path, [line | {"sample": at} for at in range(2)])
    assert [each["completion"] for each in samples] == ["c", "c"]


def read_text(node):
    return node if isinstance(node, str) else "|".join(map(read_text, node["children"]))


@pytest.mark.skipif(not shutil.which("node"), reason="The report's script needs Node.js.")
def test_the_page_shows_an_episodes_sequences_together_with_their_trained_turns_marked(tmp_path):
    report_samples(tmp_path, BRANCHES)
    command = ["node", SUPPORT / "show_page.js", tmp_path / "page.html"]
    first, second = json.loads(subprocess.check_output(command))["children"]
    assert (first["classes"], second["classes"]) == (["box", "better"], ["box", "worse"])
    trained = "assistant |trained |tokens |2 |temperature |0.5 "
    shown = [(each["classes"], read_text(each).replace("\xa0", " ")) for each in first["children"]]
    assert shown == [
        (["note"], "reward |1 |advantage |2 |cut off"),
        ([], "Sequence 1 of 2"),
        (["message"], "user |1 + 1?"),
        (["message", "trained"], f'{trained}|reasoning|hm|calls|add({{"a": "{MARKUP}"}})'),
        (["message"], "tool |2"),
        (["message", "trained"], f"{trained}|{MARKUP}"),
        ([], "Sequence 2 of 2, after the first 3 messages of sequence 1"),
        (["message", "trained"], f"{trained}|two"),
    ]
