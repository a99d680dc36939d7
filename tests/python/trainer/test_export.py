"""`rollmesh export`, to a folder and to a mock hub."""

import json

import huggingface_hub
import pytest
import torch
import transformers
from typer.testing import CliRunner

from peft_adapters import assert_same_logits, load_adapter, read_config
from projects import Project, read_tensors
from rollmesh.cli import app
from rollmesh.trainer.model_card import write_model_card
from upload_hub import open_upload_hub

SECRET = "sk-MadeUp0123456789abcdef"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("export"))
    reward = f"reward={{function: {project.path}/reward.py:score, args: {{api_key: {SECRET}}}}}"
    settings = (
        "lora.rank=2",
        "optimizer.lr=0.05",
        "steps=2",
        f"data.eval={project.path}/rows.jsonl",
        reward,
    )
    return project, project.train(*settings, "checkpoint.every=1")


@pytest.fixture
def uploads(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with open_upload_hub(monkeypatch) as hub:
        yield hub


def call(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.stderr
    return result.stderr if status else json.loads(result.stdout)


def test_a_checkpoint_is_merged_in_any_dtype_and_nothing_is_overwritten(trained, tmp_path):
    project, run = trained
    checkpoint, load = run.path / "checkpoints/step-00000001", transformers.AutoModelForCausalLM
    assert call("export", checkpoint, tmp_path / "a") == {"folder": str(tmp_path / "a")}
    assert_same_logits(
        load.from_pretrained(tmp_path / "a"), load_adapter(project.model, checkpoint)
    )
    assert "for 1 step." in (tmp_path / "a/README.md").read_text()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "a").chat_template

    call("export", tmp_path / "a", tmp_path / "b", "--dtype", "bfloat16")
    call("export", tmp_path / "b", tmp_path / "c")
    exact, rounded, kept = (read_tensors(tmp_path / name) for name in "abc")
    assert {each.dtype for each in rounded.values()} == {torch.bfloat16}
    torch.testing.assert_close(rounded, exact, check_dtype=False, rtol=2**-7, atol=0)
    torch.testing.assert_close(kept, rounded, rtol=0, atol=0)
    assert "already holds something" in call("export", run.path, tmp_path / "a", status=2)
    assert "no LoRA adapter" in call(
        "export", tmp_path / "a", tmp_path / "d", "--adapter", status=2
    )


def test_an_upload_is_private_and_has_a_card_but_no_path_or_secret(trained, uploads, tmp_path):
    project, run = trained
    assert call("export", run.path, "--hub", "tuned") == {"url": f"{uploads.address}/me/tuned"}
    repo = uploads.repos["me/tuned"]
    assert repo.private
    assert repo.files["model.safetensors"] == (run.path / "model/model.safetensors").read_bytes()
    card = repo.files["README.md"].decode()
    assert "by GRPO for 2 steps" in card
    for row in ("`optimizer.lr` | 0.05", "`lora.rank` | 2", "`loss.kind` | clipped"):
        assert f"| {row} |" in card
    assert f"| 2 | {run.result['eval_reward_after']:.3f}" in card
    assert not list(tmp_path.iterdir())

    uploaded = list(repo.files.values())
    again = ("export", run.path, "--adapter", "--hub", "tuned")
    assert "add --overwrite" in call(*again, status=2)
    call(*again, "--overwrite")
    assert {"adapter_model.safetensors", "tokenizer.json"} <= repo.files.keys()
    assert not {"model.safetensors", "config.json"} & repo.files.keys()
    for content in (*uploaded, *repo.files.values()):
        assert str(project.path).encode() not in content
        assert SECRET.encode() not in content


def test_a_public_repository_takes_only_public_uploads(trained, uploads, tmp_path, monkeypatch):
    checkpoint = trained[1].path / "checkpoints/step-00000002"
    upload = ("export", checkpoint, "--adapter", "--hub", "team/tuned")
    call(*upload, tmp_path / "kept", "--public", "--base-model", "team/base")
    repo = uploads.repos["team/tuned"]
    assert not repo.private
    assert not {"state.json", "optimizer.safetensors"} & repo.files.keys()
    assert read_config(tmp_path / "kept")["base_model_name_or_path"] == "team/base"
    assert (
        huggingface_hub.ModelCard.load(tmp_path / "kept/README.md").data.base_model == "team/base"
    )
    assert "is public" in call(*upload, "--overwrite", status=2)
    monkeypatch.setenv("HF_TOKEN", "another")
    assert "hf auth login" in call(*upload, "--public", status=2)


def test_the_users_text_stays_text_in_a_card(tmp_path):
    text = "<b>[a](b)</b>\n---\nlicense: mit"
    write_model_card(tmp_path, None, name=text, dataset=text, tags=[text])
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.datasets, card.data.tags[-1]) == (None, None, text)
    assert r"# \<b\>\[a\](b)\</b\> --- license\: mit" in card.text


def test_eval_takes_an_adapter_and_writes_its_samples(trained, tmp_path):
    project, run = trained
    samples = tmp_path / "samples.jsonl"
    command = (
        "eval",
        project.recipe,
        f"model={run.path}/adapter",
        f"data.eval={project.path}/rows.jsonl",
    )
    result = call(*command, "--samples", samples)
    lines = [json.loads(line) for line in samples.read_text().splitlines()]
    last = [each["completion"] for each in run.read("eval_samples.jsonl") if each["step"] == 2]
    assert [each["completion"] for each in lines] == last
    assert result["reward"] == run.result["eval_reward_after"]
    assert "which exists" in call(*command, "--samples", samples, status=2)
