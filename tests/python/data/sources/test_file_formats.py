import bz2
import datetime
import gzip
import hashlib
import http.server
import json
import lzma
import os
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import datasets
import hypothesis
import hypothesis.strategies as st
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from rollmesh import InputError
from rollmesh.config.recipe import DataConfig
from rollmesh.data.chat.messages import without_nulls
from rollmesh.data.columns import find_column, look_up
from rollmesh.data.sources import json_rows, text
from rollmesh.data.sources.reader import check_disjoint, open_file, open_sources
from rollmesh.errors import exit_on_errors
from rollmesh.system.progress import Progress

TEXTS = ["prompt", "question", "problem", "text"]
ROWS = [
    {"question": 'a, b; "c"\né', "answer": 12, "code": "007"},
    {"question": "d", "answer": -3, "code": "1"},
]
TABLE = 'question,answer,code\n"a, b; ""c""\né",12,007\nd,-3,1\n'
SEMICOLONS = 'question;answer;code\n"a, b; ""c""\né";12;007\nd;-3;1\n'
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
GUESSED_WRONGLY = "prompt,answer\na,007\nb,1e3\nc,NA\n"


class Read:
    def __init__(self, *names, split="train", **settings):
        names = [str(name) for name in names]
        self.rows, self.notes = [], ""
        for source in open_sources(names, DataConfig(train=names, **settings), split, TEXTS):
            self.rows += [values for _, values in source.rows]
            self.notes += "\n".join(source.notes)

    def column(self, name="prompt"):
        return [row[name] for row in self.rows]


@pytest.fixture
def write(tmp_path):
    def write_file(name, content=None):
        """Unless given content, a file has one row, whose prompt is the file's name."""
        if content is None:
            content = f"prompt\n{name}\n" if name.endswith(".csv") else json.dumps({"prompt": name})
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def refusal(*names, **settings):
    with pytest.raises(InputError) as caught:
        Read(*names, **settings)
    return str(caught.value)


FORMS = {
    "plain.csv": TABLE,
    "spaced.csv": 'Question, Answer, Code\n"a, b; ""c""\né", 12, 007\nd, -3, 1',
    "windows.csv": "\ufeff" + TABLE.replace("\n", "\r\n") + "\r\n,,\r\n",
    "SEMICOLONS.CSV": "My sums;;\n\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("b\t", "b;"),
    "bars.csv": SEMICOLONS.replace(";", "|").replace("b|", "b;"),
    "joined.csv": TABLE.replace("\nd,", "\n\ufeffquestion,answer,code\nd,"),
    "indexed.csv": pandas.DataFrame(ROWS).to_csv(),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n  \r\n"),
    "rows.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "rows.csv.bz2": bz2.compress(TABLE.encode()),
    "rows.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "rows.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_rows_named_matched_or_in_a_folder(write, name):
    path = write(f"x[v2]/parts/{name}", FORMS[name])
    for source in (path, path.parent / "*", path.parent.parent / "**/*.*", path.parent):
        assert Read(source).rows == ROWS


def test_a_cell_is_its_text_or_a_number_that_prints_as_it(write):
    columns = {
        "prompt": ["1", "2"],
        "whole": [12, -3],
        "point": [2.0, 1e-05],
        "gap": [None, 5],
        **{f"c{index}": ["1", cell] for index, cell in enumerate(["007", "1e3", "NA", "1.50"])},
        **{f"d{index}": ["1", cell] for index, cell in enumerate(["nan", " 1", "1_0", "٣", "-0"])},
    }
    lines = [columns, *zip(*columns.values(), strict=True)]
    content = "\n".join(",".join(str(cell).replace("None", "") for cell in row) for row in lines)
    read = Read(write("rows.csv", content))
    assert repr({name: read.column(name) for name in columns}) == repr(columns)


def test_only_the_prompts_column_is_kept_from_numbers_and_decides_the_case(write):
    read = Read(write("rows.csv", "text,Question,Answer\n1,2,3\n"))
    assert read.rows == [{"text": 1, "question": "2", "answer": 3}]


def test_the_cell_that_turns_a_columns_numbers_into_text_is_named(write):
    read = Read(write("rows.csv", 'prompt,answer\na,1\nb,"1,200"\nc,3\n'))
    assert read.column("answer") == ["1", "1,200", "3"]
    assert "`answer` are read as text, since line 3 has '1,200'" in read.notes


@pytest.mark.parametrize(
    "title",
    ["Problem, set 3", "Sums, week 3", "# Exported: today\n# By: me", "My sums,,\n,,", "sep=,"],
)
@pytest.mark.parametrize(
    "table",
    [
        "prompt,answer\na,1\n",
        "id,prompt\n1,a\n",
        "Problem,Level\na,b\n",
        "Question, Answer\na, 1\n",
        "question;answer\na, b;1\n",
        "id,prompt,answer\n1,a,2\n",
        "prompt\na\n",
    ],
)
def test_a_title_changes_no_row_and_is_named(write, title, table):
    titled = Read(write("titled.csv", f"{title}\n{table}"))
    assert titled.rows == Read(write("plain.csv", table)).rows
    assert title.splitlines()[0] in titled.notes


@pytest.mark.parametrize(
    "content",
    [
        "prompt,kind\nhello,text\n",
        "Prompt,Kind\nhello,problem\n",
        "prompt,german\nquestion,Frage\n",
        "prompt,kind,format\nhi,question,text\n",
        "prompt,notes;misc\nhi,x\n",
        'prompt,"two\nlines"\nhi,x\n',
        "prompt\nSolve |x| = 1; 'tis easy\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(write, content):
    path = write("rows.csv", content)
    read = Read(path)
    assert read.rows == pandas.read_csv(path).rename(columns=str.lower).to_dict("records")
    assert not read.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\none, two,3\n", "line 2: 3 cells, but the header has 2"),
        ("a.csv", 'question,answer\nx,1\n"open,3\ny,4\n', "line 3: unexpected end of data"),
        ("a.csv", "question,a,a\nx,1,2\n", "two columns are called `a`"),
        ("a.csv", "words,kind\nx,question\n", "no header with a `prompt` column"),
        ("a.csv", "Prompt,German\nquestion,Frage\n", "either line 1 or line 2 could be the header"),
        ("a.csv", "prompt,answer\na,1\nb,2\nTotal,3\n", "line 4 is a row of totals"),
        ("a.json", '[\n{"question": "a"},\n]', "line 3 is not JSON"),
        ("a.json", '[{"question": "a"}', "line 1 is not JSON"),
        ("a.json", '[{"question": "a"}]\n[{"question": "b"}]', "line 2 is not JSON: More text"),
        ("a.json", '[{"question": "a"}, 7]', "record 2 is not a JSON object"),
        ("a.jsonl", '\n{"question": "a"}\n{"question', "line 3 is not JSON"),
        ("a.jsonl", '{"a": ' + "1" * 5000 + "}", "line 1 has a number with thousands of digits"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "a.jsonl.gz cannot be read"),
        ("a.parquet", "text", "is not Parquet"),
        ("a.arrow", "text", "is not Arrow"),
        ("a.xlsx", "", "is not a .jsonl"),
    ],
    ids=range(16),
)
def test_a_broken_or_ambiguous_file_is_refused(write, name, content, message):
    assert message in refusal(write(name, content))


def test_a_missing_or_endless_file_is_refused(tmp_path, write, monkeypatch):
    assert "nothing.jsonl: No such file" in refusal(tmp_path / "nothing.jsonl")
    assert "*.jsonl: No such file" in refusal(tmp_path / "*.jsonl")
    assert "holds no data file, only a.xlsx" in refusal(write("a.xlsx", "").parent)
    os.mkfifo(tmp_path / "pipe.csv")
    assert "not a regular file" in refusal(tmp_path / "pipe.csv")
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 20)
    assert "line 1 is over 20 characters" in refusal(write("a.jsonl", LINES))
    assert "record 1 is over 20" in refusal(write("a.json", '[{"prompt": "' + "a" * 2**18))
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    assert "GiB" in refusal(write("a.jsonl.gz", gzip.compress(b"{}\n" * 1000)))


@pytest.mark.parametrize(("name", "content"), [("a.csv", TABLE), ("a.jsonl", LINES)], ids=range(2))
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_another_encoding_is_read_only_by_its_name(write, name, content, encoding):
    path = write(name, content.encode(encoding))
    assert "is not UTF-8 text. Set `data.encoding`" in refusal(path)
    assert "`data.encoding`" in refusal(write(f".{name}", '{"a": 1}'.encode("utf-16-le")))
    assert Read(path, encoding=encoding).rows == Read(path.parent, encoding=encoding).rows == ROWS


def test_a_byte_that_does_not_decode_is_named_by_its_line(write):
    assert "line 5001 is not UTF-8" in refusal(write("a.jsonl", b"{}\n" * 5000 + b'{"\xe9": 1}'))


@pytest.mark.parametrize("encoding", ["ansi-ish", "hex"])
def test_an_unknown_encoding_is_refused_by_name(write, encoding):
    assert f"`data.encoding` is {encoding}" in refusal(write("a.csv"), encoding=encoding)


def nest(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("depth", [100, 700, 100_000])
def test_deep_nesting_is_refused_in_json(write, depth):
    row = f'{{"prompt": "a", "deep": {"[" * depth}1{"]" * depth}}}'
    assert "line 1 is nested too deeply: the limit is 100" in refusal(write("a.jsonl", row))
    assert "record 1 is nested too deeply: the limit is 100" in refusal(write("a.json", f"[{row}]"))


def test_nesting_within_the_limit_is_read(write):
    row = {"prompt": "[{" * 200, "deep": nest(99)}
    assert Read(write("a.jsonl", json.dumps(row))).rows == [row]


@pytest.mark.parametrize("depth", [101, 700])
def test_deep_nesting_is_refused_in_parquet(tmp_path, depth):
    column = pyarrow.array([1])
    for _ in range(depth):
        column = pyarrow.StructArray.from_arrays([column], ["a"])
    pyarrow.parquet.write_table(pyarrow.table({"deep": column}), tmp_path / "a.parquet")
    assert "100 levels" in refusal(tmp_path / "a.parquet")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@hypothesis.settings(
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(
    st.lists(st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=3), max_size=4),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 9),
)
def test_an_array_is_the_same_wherever_its_pieces_end(write, monkeypatch, rows, indent, piece):
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", piece)
    monkeypatch.setattr(json_rows, "_WINDOW_CHARACTERS", piece)
    assert Read(write("a.json", json.dumps(rows, indent=indent))).rows == rows


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet"])
def test_rows_that_are_dropped_take_no_memory(tmp_path, ending):
    frame = pandas.DataFrame({"prompt": ["word " * 2000] * 2000, "answer": 1})
    path = tmp_path / f"rows.{ending}"
    if ending.startswith("json"):
        frame.to_json(path, orient="records", lines=ending == "jsonl")
    else:
        getattr(frame, f"to_{ending}")(path)
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_file(path, TEXTS).rows) == 2000
        assert tracemalloc.get_traced_memory()[1] < 5e6  # of 20 MB
    finally:
        tracemalloc.stop()


def test_what_pandas_adds_is_taken_out(tmp_path, write):
    when = datetime.datetime(2024, 1, 13, 10, 30)
    frame = pandas.DataFrame({"prompt": ["a", "b", "c"], "answer": [0.5, None, 1], "when": when})
    frame.iloc[[1, 0, 2]].to_parquet(tmp_path / "a.parquet")
    assert "__index_level_0__" in pyarrow.parquet.read_schema(tmp_path / "a.parquet").names
    assert Read(tmp_path / "a.parquet").rows[0] == {"prompt": "b", "answer": None, "when": when}
    assert Read(write("a.jsonl", '{"answer": NaN}')).rows == [{"answer": None}]


def test_maps_and_structs_in_arrow(tmp_path):
    kind = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    table = pyarrow.table({"counts": pyarrow.array([[{"a": 1}, {"b": 2}], None], kind)})
    pyarrow.feather.write_feather(table, tmp_path / "maps.feather")
    assert Read(tmp_path / "maps.feather").column("counts") == [[{"a": 1}, {"b": 2}], None]
    assert not open_file(tmp_path / "maps.feather", TEXTS).fills_nulls
    structs = pyarrow.table({"calls": [[{"town": "x"}], [{"song": "y"}]]})
    pyarrow.parquet.write_table(structs, tmp_path / "structs.parquet")
    assert open_file(tmp_path / "structs.parquet", TEXTS).fills_nulls


def test_the_json_feature_of_datasets_is_decoded(tmp_path):
    rows = [
        {"messages": [{"role": "user", "arguments": {"town": "x", "song": None}}], "extra": [1]},
        {"messages": [{"role": "tool", "arguments": None}], "extra": "some text"},
    ]
    message = {"role": datasets.Value("string"), "arguments": datasets.Json()}
    features = datasets.Features(messages=datasets.List(message), extra=datasets.Json())
    table = datasets.Dataset.from_list(rows, features=features)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    assert Read(tmp_path / "a.parquet").rows == Read(tmp_path / "saved").rows == rows
    (message,) = without_nulls(Read(tmp_path / "a.parquet").rows[0]["messages"])
    assert message["arguments"] == {"town": "x", "song": None}


def test_a_folder_keeps_its_cells_and_names_what_it_passes_over(write, tmp_path):
    write("train.csv", GUESSED_WRONGLY)
    others = ["more.csv", "test.csv", ".hidden.csv", "notes.txt", "sums.xlsx", "metadata.json"]
    for name in [*others, "README.md", ".gitattributes"]:
        write(name)
    read = Read(tmp_path)
    assert read.column("answer") == ["007", "1e3", "NA"]
    assert all(name in read.notes for name in others)
    assert "README" not in read.notes
    assert "test.csv" not in Read(tmp_path, eval=[str(tmp_path)]).notes


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        (["train.csv"], ["test.csv"], "test"),
        (["a.csv", "b.jsonl", "c/d.csv"], ["Sums_Test.csv", "held-out.jsonl"], "test"),
        (["train_0.jsonl", "train_1.jsonl"], ["dev.jsonl"], "validation"),
        (["latest.csv"], ["val.csv"], "val"),
        (["train/a.csv", "train/unit_test_1.csv"], ["test/a.csv", "train/test.csv"], "test"),
        (["train.csv"], ["hard.csv"], "hard"),
        (
            ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
            ["data/train_hard-00000-of-00001.jsonl"],
            "train_hard",
        ),
    ],
)
def test_a_folder_is_split_by_its_names(write, tmp_path, train, held_out, split):
    for name in [*train, *held_out]:
        write(name)
    assert Read(tmp_path).column() == train
    assert Read(tmp_path, split=split).column() == held_out
    check_disjoint(DataConfig(train=str(tmp_path), eval=str(tmp_path), eval_split=split), TEXTS)
    assert "has no split `tset`" in refusal(tmp_path, split="tset")


def test_missing_shards_copies_and_empty_files_are_named(write, tmp_path):
    for name in ("a.csv", "a.jsonl", "b-00001-of-00003.csv"):
        write(name)
    write("c.jsonl", "")
    notes = Read(tmp_path).notes
    assert "a.csv, a.jsonl are all read" in notes
    assert "only 1 of 3 shards" in notes
    assert "c.jsonl has no rows" in notes


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/a-*}
  - {split: test, path: [main/b.jsonl]}
- config_name: other
  data_dir: other
---
"""


def test_subsets_are_those_of_the_card_or_folders(write, tmp_path):
    folder = write("x[v2]/README.md", CARD).parent
    for name in ("main/a-1.jsonl", "main/a-2.jsonl", "main/b.jsonl", "other/train.jsonl"):
        write(f"plain/{name}", write(f"x[v2]/{name}").read_text())
    plain = write("plain/README.md", CARD).parent
    for subset, split in (("main", "train"), ("main", "test"), ("other", "train")):
        truth = datasets.load_dataset(str(plain), subset, split=split, cache_dir=tmp_path / "cache")
        assert Read(folder, subset=subset, split=split).rows == truth.to_list()
    assert "has the subsets main, other. Set `data.subset`" in refusal(folder)
    (folder / "README.md").unlink()
    assert Read(folder, subset="other").column() == ["x[v2]/other/train.jsonl"]
    assert "has no subset `mian`" in refusal(folder, subset="mian")


def test_what_datasets_saves(tmp_path):
    table = datasets.Dataset.from_dict({"prompt": [str(number) for number in range(10)]})
    splits = datasets.DatasetDict(train=table, train_hard=table.select([3]), test=table.select([7]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"prompt": "in a cache file"})
    (shard,) = (tmp_path / "saved/test").glob("data-*.arrow")
    (tmp_path / "saved/train/data-00000-of-00001.arrow").write_bytes(shard.read_bytes())
    assert Read(tmp_path / "saved").rows == Read(tmp_path / "saved/train").rows == table.to_list()
    assert Read(tmp_path / "saved", split="train_hard").column() == ["3"]
    assert Read(tmp_path / "saved/test", shard).column() == ["7", "7"]
    assert Read(tmp_path / "saved", split="train[30%:80%]+test").column() == [*"34567", "7"]
    table.to_parquet(tmp_path / "table/train.parquet")
    assert Read(tmp_path / "table", split="train[-2:]").column() == ["8", "9"]
    assert "is not a split" in refusal(tmp_path / "saved", split="train[x]")


def test_other_forms_of_a_folder_are_left_to_datasets(write, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert Read(write("lines/train.txt", "a\n\nb c\n").parent).column("text") == ["a", "b c"]
    with zipfile.ZipFile(write("zipped/train.zip", ""), "w") as archive:
        archive.writestr("rows.jsonl", LINES)
    write("field/README.md", "---\nconfigs:\n- {config_name: default, field: data}\n---\n")
    write("field/train.json", json.dumps({"data": ROWS}))
    for name in ("zipped", "field"):
        read = Read(tmp_path / name)
        assert read.column("answer") == [12, -3]
        assert "guesses types" in read.notes


def test_patterns_reach_through_brackets_and_links_but_not_into_runs(write, tmp_path):
    names = ["a[1]/b[2]/c.jsonl", "a[1]/d.jsonl", "a[1]/run/mine.jsonl"]
    for name in [*names, "a[1]/.ipynb_checkpoints/d.jsonl", "a[1]/run/samples.jsonl"]:
        write(name)
    write("a[1]/run/plan.json", '{"format_version": 1}')
    write("a[1]/run/model/tokenizer.json")
    (tmp_path / "a[1]/loop").symlink_to(tmp_path / "a[1]")
    for source in ("a[1]", "a[1]/**", "**/*.jsonl"):
        read = Read(tmp_path / source)
        assert read.column() == names
        assert "samples.jsonl" in read.notes
    assert Read(tmp_path / "*/b[2]/[a-c].jsonl").column() == names[:1]
    assert Read(tmp_path / "*/run/samples.jsonl").column() == ["a[1]/run/samples.jsonl"]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("rows/*.jsonl", "rows/b.jsonl"),
        ("rows/b.jsonl", "rows/*.jsonl"),
        ("rows/b*", "rows/b*"),
        ("rows", "rows/b.jsonl"),
        ("rows", "rows"),
        ("soft.jsonl", "rows/b.jsonl"),
        ("hard.jsonl", "rows/b.jsonl"),
        ("linked/b.jsonl", "rows/b.jsonl"),
    ],
)
def test_a_held_out_file_that_training_reaches_is_refused(write, tmp_path, train, held_out):
    path = write("rows/b.jsonl")
    (tmp_path / "soft.jsonl").symlink_to(path)
    (tmp_path / "hard.jsonl").hardlink_to(path)
    (tmp_path / "linked").symlink_to(path.parent)
    with pytest.raises(InputError, match=r"rows/b\.jsonl is held out by `data\.eval`"):
        check_disjoint(
            DataConfig(train=str(tmp_path / train), eval=str(tmp_path / held_out)), TEXTS
        )


def test_a_pattern_that_mixes_splits_says_so(write, tmp_path):
    write("train/a.csv")
    assert not Read(tmp_path / "*").notes
    write("test/a.csv")
    assert "matches files that are named as held out" in Read(tmp_path / "*").notes


def test_slices_of_one_split_must_not_overlap(write):
    folder = str(write("rows.csv", "prompt\n" + "a\n" * 10).parent)
    both = {"train": folder, "eval": folder, "eval_split": "train[80%:]"}
    check_disjoint(DataConfig(**both, train_split="train[:8]"), TEXTS)
    with pytest.raises(InputError, match="is held out"):
        check_disjoint(DataConfig(**both, train_split="train[:9]"), TEXTS)


def test_a_file_named_for_both_is_allowed_with_a_note(write):
    path = str(write("rows.csv"))
    check_disjoint(DataConfig(train=path, eval=path), TEXTS)
    assert "not held-out ones" in Read(path, eval=path, split="test").notes


def test_columns_are_found_whatever_their_case_and_spaces():
    row = {"Final  Answer": 1, "Prompt": 2, "question": 3, "Reward Model": {"Ground-Truth": 4}}
    assert (look_up(row, "final_answer"), look_up(row, "reward_model.ground_truth")) == (1, 4)
    assert find_column(row, ["problem", "prompt"]) == "Prompt"
    assert find_column(row, ["prompt", "question"]) == "question"
    with pytest.raises(InputError, match="both `Answer` and `ANSWER` could be the column"):
        look_up({"Answer": 1, "ANSWER": 2}, "answer")


@pytest.mark.parametrize(
    ("header", "parameter", "settings"),
    [
        ("prompt,Answer", "answer", []),
        ("Question,Answer", "Answer", ["data.columns.answer=Answer"]),
        ("The Task,Final Answer", "final_answer", ["data.columns.prompt=the_task"]),
    ],
)
def test_a_reward_gets_a_column_whatever_its_case(project, write, header, parameter, settings):
    write("rows/train.csv", f"Problem, set 3\n{header}\na,007\nb,1e3\n")
    project.set_reward(
        f"def score(completions, {parameter}):\n    return [len(each) for each in {parameter}]"
    )
    run = project.train(f"data.train={project.path / 'rows'}", *settings)
    assert set(run.column("reward")) == {3}


def test_a_run_refuses_to_train_on_its_held_out_file_and_shows_notes(project, write, capsys):
    write("rows/train.csv")
    held_out = f"data.eval={write('rows/gold.csv')}"
    assert "gold.csv is held out" in project.refusal(f"data.train={project.path}/rows/*", held_out)
    write("rows/more\x1b[2J.csv")
    project.train(f"data.train={project.path}/rows", held_out)
    assert "passed over more\\x1b[2J.csv" in capsys.readouterr().err


def test_control_characters_are_shown_as_text(capsys):
    hostile = "[bold]\x1b]0;title\x07\x9b2J\r\u202e\ud83d é"
    shown = r"[bold]\x1b]0;title\x07\x9b2J\r\u202e\ud83d é"
    Progress().say(hostile)
    Progress().warn(hostile)
    for kind in (InputError, OSError, KeyError, ValueError):
        with pytest.raises(SystemExit), exit_on_errors():
            raise kind(hostile)
    printed = capsys.readouterr().err
    assert printed.count(shown) == 6
    assert printed.replace("\n", "").isprintable()
    assert str(InputError(hostile)) == shown


def test_escapes_in_a_column_or_an_exception_never_reach_the_terminal(project, capfd):
    project.set_reward("def score(completions):\n    raise ValueError('\\x1b[31mred')")
    assert "\\x1b[31mred" in project.refusal("steps=20") + (printed := capfd.readouterr().err)
    assert "\x1b[31mred" not in printed
    project.set_rows([{"\x1b[2Jname": "a"}])
    assert "\\x1b[2Jname" in project.refusal()


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the hub's API as `datasets` needs for one repository."""

    COMMIT = "a" * 40
    FILES = (("train.csv", GUESSED_WRONGLY), ("test.csv", "prompt,answer\nd,1\n"))

    def do_GET(self):
        path, files = self.path.partition("?")[0], dict(self.FILES)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": self.COMMIT}
            for name, content in self.FILES
        ]
        if "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/tree/" in path:
            body = json.dumps(entries) if path.endswith(self.COMMIT) else None
        elif "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([entry for entry in entries if entry["path"] in asked])
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/sums", "sha": self.COMMIT, "siblings": siblings})
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(path.encode()).hexdigest()}"')
        self.send_header("Content-Length", str(len(body or "")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


READ_FROM_HUB = """
import datasets, huggingface_hub
from rollmesh.data.sources.reader import open_sources
from rollmesh.config.recipe import Data

datasets.config.USE_PARQUET_EXPORT = False  # another server has it
for is_offline in (False, True):
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = is_offline
    for source in open_sources(["org/sums"], Data(train="org/sums"), "train", ["prompt"]):
        print(source.name, [row["answer"] for _, row in source.rows])
"""


def test_a_table_on_the_hub_keeps_its_cells_online_and_offline(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", READ_FROM_HUB]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "org/sums/train.csv ['007', '1e3', 'NA']\n" * 2, result.stderr
