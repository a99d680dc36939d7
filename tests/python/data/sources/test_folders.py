"""Which files a folder or a pattern gives to each split and subset."""

import json
import zipfile

import datasets
import pytest

from data_files import GUESSED_WRONGLY, LINES, ROWS, TEXTS, Read, refusal
from rollmesh.config.data import DataConfig
from rollmesh.data.sources.reader import check_disjoint


def test_a_folder_keeps_cells_as_written_and_names_the_files_it_skips(write, tmp_path):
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
def test_file_names_decide_the_splits_of_a_folder(write, tmp_path, train, held_out, split):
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


def test_subsets_come_from_the_dataset_card_or_from_subfolders(write, tmp_path):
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


def test_a_folder_from_save_to_disk_is_read_by_split_and_slice(tmp_path):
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


def test_other_folder_formats_are_read_by_the_datasets_library(write, tmp_path, monkeypatch):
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


def test_patterns_cope_with_brackets_and_link_loops_and_skip_a_runs_output(write, tmp_path):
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
