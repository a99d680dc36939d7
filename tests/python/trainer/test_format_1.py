"""Runs that Rollmesh 0.1.0 stopped at step 2 resume to the metrics of its own unbroken runs.

support/format_1.tar.gz holds a project with two such runs, `lora` and `dpo`, without their reports.
"""

import json
import os
import shutil

import pytest
import safetensors.torch

import rollmesh
from locations import SUPPORT
from projects import Run
from rollmesh.trainer.report.page import write_report

OLD_KEY = b"made-up-key-1"


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(SUPPORT / "format_1.tar.gz", tmp_path)
    return tmp_path


@pytest.mark.quick
@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_an_old_run_resumes_and_owns_its_files_and_no_others(old, name):
    run = old / name
    notes = [run / "model/README.md", run / "checkpoints/step-00000002/notes.txt"]
    for path in notes:
        path.write_text("mine")
    weights = (run / "model/model.safetensors").read_bytes()
    rollmesh.train(old / f"{name}.yaml", ["steps=4", "checkpoint.keep=1"])
    expected = (old / f"{name}.expected.jsonl").read_text().splitlines()
    for step, line in zip(Run(run, None).metrics, map(json.loads, expected), strict=True):
        assert {key: step[key] for key in line} == pytest.approx(line, rel=1e-4, abs=1e-6)
    assert (run / "model/model.safetensors").read_bytes() != weights
    assert list(notes[1].parent.iterdir()) == [notes[1]]
    assert [path.read_text() for path in notes] == ["mine", "mine"]


def test_a_file_under_a_name_that_is_newer_than_the_run_stays_the_users(old):
    mine = old / "lora/eval_samples.jsonl"
    mine.write_text("mine\n")
    with pytest.raises(rollmesh.InputError, match=mine.name):
        rollmesh.train(old / "lora.yaml", ["steps=4"])
    assert mine.read_text() == "mine\n"


def test_the_secret_that_an_old_run_stored_is_not_shown_and_then_taken_out(old):
    assert OLD_KEY in (old / "lora/recipe.yaml").read_bytes()
    write_report([old / "lora"], old / "page.html")
    assert OLD_KEY not in (old / "page.html").read_bytes()
    rollmesh.train(old / "lora.yaml", ["reward.args.api_key=made-up-key-2"])
    assert not [p for p in (old / "lora").rglob("*") if p.is_file() and OLD_KEY in p.read_bytes()]


def test_an_old_runs_adapters_are_not_merged_into_another_base(old):
    path = old / "base/model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.layers.0.mlp.up_proj.weight"] += 0.01
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(rollmesh.InputError, match=f"model {old / 'base'}"):
        rollmesh.train(old / "lora.yaml")


def test_an_old_run_goes_on_with_other_tokens_only_if_its_rows_are_the_same(old, capsys):
    rows = old / "rows.jsonl"
    status, content = rows.stat(), rows.read_text()
    rows.write_text(content.replace("rose", "wine"))
    with pytest.raises(rollmesh.InputError, match=r"`data\.train` have changed"):
        rollmesh.train(old / "dpo.yaml", ["steps=3"])
    rows.write_text(content)
    os.utime(rows, ns=(status.st_atime_ns, status.st_mtime_ns))
    state = old / "dpo/checkpoints/step-00000002/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"data_fingerprint": "other"}))
    assert rollmesh.train(old / "dpo.yaml", ["steps=3"])["steps"] == 3
    assert "into other tokens" in capsys.readouterr().err


def test_an_edited_file_of_an_old_model_is_not_replaced(old):
    (old / "dpo/model/generation_config.json").write_text('{"temperature": 0.5}')
    with pytest.raises(rollmesh.InputError, match=r"model/generation_config\.json"):
        rollmesh.train(old / "dpo.yaml", ["steps=3"])
