"""How prompts are checked, dropped by length and ordered into steps."""

import collections

import pytest

import tiny
from rollmesh.data import prompts
from tiny import BOS, encode


def rows_by_step(run):
    steps = collections.defaultdict(list)
    for sample in run.samples:
        if sample["sample"] == 0:
            steps[sample["step"]].append(sample["row"])
    return list(steps.values())


def test_an_epoch_has_each_row_once_and_may_end_short(project):
    assert rows_by_step(project.train("epochs=1", "data.shuffle=false")) == [[0, 1, 2, 3], [4]]
    first, second = rows_by_step(project.train("epochs=2", "batch.rows=8", "batch.updates=8"))
    assert first != second
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4]


def test_long_prompts_are_dropped_and_counted(project, capsys):
    project.set_rows([{"prompt": "a" * length} for length in (116, 115, 3)])
    assert rows_by_step(project.train("data.shuffle=false")) == [[1, 2]]
    assert "dropped 1 more, with prompts over 116 tokens" in capsys.readouterr().err
    assert "every prompt is over the limit of 2 tokens" in project.refusal(
        "data.max_prompt_tokens=2"
    )
    assert "128 positions" in project.refusal("sampling.max_new_tokens=128")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{'prompt': 'a'}", "line 3 is not JSON"),
        (b'["a"]', "line 3 is not a JSON object"),
        (b"[" * 100_000, "line 3 is nested too deeply"),
        (b'{"question": "a"}', "line 3: there is no `prompt` column, only question"),
        (b'{"prompt": ""}', "line 3: `prompt` is empty"),
        (b"""{"prompt": "[{'role': 'user', 'content': 'a'}]"}""", "messages printed as text"),
        (b'{"prompt": 7}', "line 3: `prompt` is neither text nor a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "line 3: `prompt` is neither"),
        (b'{"prompt": "\\ud83d"}', "line 3: the prompt holds half"),
        (b'{"prompt": "caf\xe9"}', "line 3 is not UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named(project, line, message):
    (project.path / "rows.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    assert message in project.refusal()


def test_a_file_with_no_rows_is_refused(project):
    project.set_rows([])
    assert "has no rows" in project.refusal()


def test_a_chat_needs_a_template(project):
    (project.path / "model/chat_template.jinja").unlink()
    assert "line 1: the prompt is a chat, but the model has no chat template" in project.refusal(
        "data.chat=true"
    )


@pytest.mark.parametrize("measured_exactly", [0, 100])
def test_a_prompt_is_measured_with_its_system_message_and_tools(
    project, monkeypatch, measured_exactly
):
    monkeypatch.setattr(prompts, "_ROWS_MEASURED_EXACTLY", measured_exactly)
    project.set_model("llama", template=tiny.TEMPLATE + "{{ tools[0].name if tools }}")
    project.set_rows(
        [{"prompt": "ab"}, {"prompt": "abc"}, {"prompt": "ab", "tools": [{"name": "x"}]}]
    )
    ids = [BOS, *encode("system:be brief\nuser:ab\nassistant:")]
    run = project.train("data.system=be brief", f"data.max_prompt_tokens={len(ids)}")
    assert {sample["row"]: sample["prompt_ids"] for sample in run.samples} == {0: ids}


def test_a_prompt_of_multibyte_characters_is_measured_in_a_large_file(project, monkeypatch):
    monkeypatch.setattr(prompts, "_ROWS_MEASURED_EXACTLY", 0)
    project.set_model("llama", alphabet=tiny.ALPHABET + "Ã©")  # These are the two bytes of "é".
    project.set_rows([{"prompt": "é" * 5}, {"prompt": "é" * 4}])
    assert rows_by_step(project.train("data.max_prompt_tokens=9")) == [[1]]


def test_an_answer_of_zero_is_not_missing(project):
    project.set_rows([{"prompt": "a", "answer": 0, "solution": "one less than 1"}])
    project.set_reward("def score(solution_str, ground_truth): return ground_truth == 0")
    assert set(project.train().column("reward")) == {1}
