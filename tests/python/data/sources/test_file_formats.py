"""Every file format gives the same rows, and a file that cannot be read is refused."""

import bz2
import gzip
import json
import lzma
import os
import tracemalloc

import hypothesis
import hypothesis.strategies as st
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from data_files import LINES, ROWS, TEXTS, Read, refusal
from rollmesh.data.sources import json_rows, text
from rollmesh.data.sources.reader import open_file

TABLE = 'question,answer,code\n"a, b; ""c""\né",12,007\nd,-3,1\n'
SEMICOLONS = 'question;answer;code\n"a, b; ""c""\né";12;007\nd;-3;1\n'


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


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMS)
def test_each_format_gives_the_same_rows_by_path_pattern_or_folder(write, name):
    path = write(f"x[v2]/parts/{name}", FORMS[name])
    for source in (path, path.parent / "*", path.parent.parent / "**/*.*", path.parent):
        assert Read(source).rows == ROWS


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


def test_a_missing_irregular_or_oversized_file_is_refused(tmp_path, write, monkeypatch):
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
def test_a_file_that_is_not_utf_8_needs_the_encoding_setting(write, name, content, encoding):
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
def test_a_json_array_gives_the_same_rows_at_any_read_size(write, monkeypatch, rows, indent, piece):
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", piece)
    monkeypatch.setattr(json_rows, "_WINDOW_CHARACTERS", piece)
    assert Read(write("a.json", json.dumps(rows, indent=indent))).rows == rows


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet"])
def test_rows_are_streamed_and_not_held_in_memory(tmp_path, ending):
    frame = pandas.DataFrame({"prompt": ["word " * 2000] * 2000, "answer": 1})
    path = tmp_path / f"rows.{ending}"
    if ending.startswith("json"):
        frame.to_json(path, orient="records", lines=ending == "jsonl")
    else:
        getattr(frame, f"to_{ending}")(path)
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_file(path, TEXTS).rows) == 2000
        assert tracemalloc.get_traced_memory()[1] < 5e6  # The prompts total 20 MB.
    finally:
        tracemalloc.stop()
