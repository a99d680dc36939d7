"""The parts of held-out data that are evaluated apart."""

import datasets
import pytest

from loaded_rows import load
from rollmesh import InputError
from rollmesh.data.parts import MAX_VALUES

ROW, LINE = {"text": "Oak"}, '{"text": "Oak"}\n'


def test_files_are_parts_but_a_folders_shards_are_one(chat_model, write, tmp_path):
    for name in ("x/a.jsonl", "y/a.jsonl", "set/1.jsonl", "set/2.jsonl"):
        write(name, LINE)
    single = write("c.jsonl", LINE)
    sources = [tmp_path / "?" / "a.jsonl", tmp_path / "set", single, write("c.json", LINE)]
    assert load(chat_model, [ROW], held_out=sources).list_parts() == {
        "x/a": [0],
        "y/a": [1],
        "set": [2, 3],
        "c": [4],
        "c_2": [5],
    }
    assert load(chat_model, [ROW], held_out=tmp_path / "set").list_parts() == {}


def test_a_dict_names_its_parts_and_data_source_adds_more(chat_model):
    rows = [{"prompt": "a", "completion": text, "data_source": "sums"} for text in ("", "7")]
    named = {"easy": datasets.Dataset.from_list(rows), "hard": [ROW | {"data_source": "easy"}, ROW]}
    assert load(chat_model, [ROW], held_out=named).list_parts() == {
        "easy": [1],
        "hard": [2, 3],
        "sums": [1],
        "easy_2": [2],
    }
    assert load(chat_model, [ROW], held_out={"only": [ROW]}).list_parts() == {"only": [0]}
    with pytest.raises(InputError, match="its values must be rows, but `a` is text"):
        load(chat_model, [ROW], held_out={"a": "a.jsonl"})


def test_a_column_of_ids_makes_no_parts(chat_model):
    rows = [ROW | {"data_source": number} for number in range(MAX_VALUES + 1)]
    assert len(load(chat_model, [ROW], held_out=rows[1:]).list_parts()) == MAX_VALUES
    data = load(chat_model, [ROW], held_out=rows)
    assert data.list_parts() == {}
    assert "not evaluated apart" in data.warnings[0]
