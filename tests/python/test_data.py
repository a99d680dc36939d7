import collections
import json

import datasets
import pytest

import tiny
from rollmesh import InputError, dataset, json_lines
from rollmesh.data_files import open_sources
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


def test_a_file_as_people_save_it(project):
    content = '\ufeff{"q": "a"}\r\n\r\n  \r\n{"q": "b", "note": "é\u2028"}'
    (project.path / "rows.jsonl").write_bytes(content.encode())
    samples = project.train("data.columns.prompt=q").samples
    assert {s["row"]: s["prompt_ids"] for s in samples} == {
        0: [BOS, *encode("a")],
        1: [BOS, *encode("b")],
    }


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


def test_a_bad_file_is_named(project, monkeypatch):
    assert "nothing.jsonl: No such file" in project.refusal("data.train=nothing.jsonl")
    monkeypatch.setattr(json_lines, "MAX_LINE_BYTES", 20)
    assert "line 2 is over 20 bytes" in project.refusal()
    project.set_rows([])
    assert "has no rows" in project.refusal()


def test_a_chat_needs_a_template(project):
    (project.path / "model/chat_template.jinja").unlink()
    assert "line 1: the prompt is a chat, but the model has no chat template" in project.refusal(
        "data.chat=true"
    )


ROWS = [
    {"question": 'a, b; "c"\né', "answer": 12, "code": "007"},
    {"question": "d", "answer": -3, "code": "1"},
]
TABLE = 'question,answer,code\n"a, b; ""c""\né",12,007\nd,-3,1\n'
SEMICOLONS = 'question;answer;code\n"a, b; ""c""\né";12;007\nd;-3;1\n'


def read(*names):
    sources = open_sources([str(name) for name in names], None, "train", ["question"])
    return [values for source in sources for _, values in source.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", TABLE),
        ("rows.csv", 'Question, Answer, Code\n"a, b; ""c""\né", 12, 007\nd, -3, 1'),
        ("rows.csv", "\ufeff" + TABLE.replace("\n", "\r\n") + "\r\n,,\r\n"),
        ("ROWS.CSV", "My sums;;\n\n" + SEMICOLONS),
        ("rows.tsv", SEMICOLONS.replace(";", "\t").replace("b\t", "b;")),
        ("rows.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("rows.json", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=range(7),
)
def test_each_form_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == ROWS


def test_several_files_and_data_sets(tmp_path):
    for index, row in enumerate(ROWS):
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / f"hub/train-{index}.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "hub/*.parquet") == read(tmp_path / "hub") == ROWS
    assert read(tmp_path / "saved", tmp_path / "hub/train-0.parquet") == [*ROWS, ROWS[0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\none, two,3\n", "line 2: 3 cells, but the header has 2"),
        ("a.csv", 'question,answer\nx,1\n"open,3\ny,4\n', "line 3: unexpected end of data"),
        ("a.csv", "question,a,a\nx,1,2\n", "two columns are called `a`"),
        ("a.csv", "text,kind\nx,question\n", "no header with a `question` column"),
        ("a.json", '[{"question": "a"},]', "is not JSON"),
        ("a.parquet", "text", "is not Parquet"),
        ("a.xlsx", "", "is not a .jsonl"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("measured_exactly", [0, 100])
def test_t8_a_prompt_is_measured_with_its_system_message_and_tools(
    project, monkeypatch, measured_exactly
):
    monkeypatch.setattr(dataset, "_ROWS_MEASURED_EXACTLY", measured_exactly)
    project.set_model("llama", template="{{ tools[0].name if tools }}" + tiny.TEMPLATE)
    project.set_rows(
        [{"prompt": "ab"}, {"prompt": "abc"}, {"prompt": "ab", "tools": [{"name": "x"}]}]
    )
    ids = [BOS, *encode("system:be brief\nuser:ab\nassistant:")]
    run = project.train("data.system=be brief", f"data.max_prompt_tokens={len(ids)}")
    assert {sample["row"]: sample["prompt_ids"] for sample in run.samples} == {0: ids}
