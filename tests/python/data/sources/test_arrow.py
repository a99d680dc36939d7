"""Parquet and Arrow files as pandas, pyarrow and `datasets` write them."""

import datetime

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from data_files import TEXTS, Read, refusal
from rollmesh.data.chat.messages import without_nulls
from rollmesh.data.sources.reader import open_file


@pytest.mark.parametrize("depth", [101, 700])
def test_deep_nesting_is_refused_in_parquet(tmp_path, depth):
    column = pyarrow.array([1])
    for _ in range(depth):
        column = pyarrow.StructArray.from_arrays([column], ["a"])
    pyarrow.parquet.write_table(pyarrow.table({"deep": column}), tmp_path / "a.parquet")
    assert "100 levels" in refusal(tmp_path / "a.parquet")


def test_the_index_of_pandas_is_dropped_and_nan_becomes_none(tmp_path, write):
    when = datetime.datetime(2024, 1, 13, 10, 30)
    frame = pandas.DataFrame({"prompt": ["a", "b", "c"], "answer": [0.5, None, 1], "when": when})
    frame.iloc[[1, 0, 2]].to_parquet(tmp_path / "a.parquet")
    assert "__index_level_0__" in pyarrow.parquet.read_schema(tmp_path / "a.parquet").names
    assert Read(tmp_path / "a.parquet").rows[0] == {"prompt": "b", "answer": None, "when": when}
    assert Read(write("a.jsonl", '{"answer": NaN}')).rows == [{"answer": None}]


def test_maps_become_dicts_and_only_structs_have_filled_in_nulls(tmp_path):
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
