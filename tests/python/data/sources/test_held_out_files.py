"""Training never reads held-out rows without an error or a note."""

import pytest

from data_files import TEXTS, Read
from rollmesh import InputError
from rollmesh.config.data import DataConfig
from rollmesh.data.sources.reader import check_disjoint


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


def test_one_file_named_for_both_train_and_eval_is_allowed_with_a_note(write):
    path = str(write("rows.csv"))
    check_disjoint(DataConfig(train=path, eval=path), TEXTS)
    assert "not held-out ones" in Read(path, eval=path, split="test").notes


def test_a_run_refuses_to_train_on_its_held_out_file_and_shows_notes(project, write, capsys):
    write("rows/train.csv")
    held_out = f"data.eval={write('rows/gold.csv')}"
    assert "gold.csv is held out" in project.refusal(f"data.train={project.path}/rows/*", held_out)
    write("rows/more\x1b[2J.csv")
    project.train(f"data.train={project.path}/rows", held_out)
    assert "passed over more\\x1b[2J.csv" in capsys.readouterr().err
