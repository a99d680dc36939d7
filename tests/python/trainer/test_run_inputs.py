"""A run resumes with the inputs that it began with, or refuses by name."""

import datetime
import json
import shutil
import types

import pytest
import safetensors.torch

import rollmesh
import tiny
from hub import NAME
from projects import PROMPTS, REWARD, Run
from rollmesh._engine import core


def change_weights(folder):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    changed = {name: 1.5 * tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(changed, path, metadata={"format": "pt"})


def add_judge(project):
    folder = project.path / "judge"
    tiny.make_classifier(tiny.make_model("qwen3")).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def assert_same_run(path, unbroken):
    assert Run(path, None).samples == unbroken.samples
    name = "model/model.safetensors"
    assert (path / name).read_bytes() == (unbroken.path / name).read_bytes()


def test_changed_models_and_rows_are_refused_by_name(project):
    judge, model, held_out = add_judge(project), project.path / "model", project.path / "held.jsonl"
    project.set_rows([{"prompt": prompt, "answer": "1"} for prompt in PROMPTS])
    held_out.write_text('{"prompt": "b", "answer": "1"}\n')
    template = project.path / "template.jinja"
    template.write_text(tiny.TEMPLATE)
    settings = [
        "lora.rank=2",
        f"reward.model={judge}",
        f"data.eval={held_out}",
        f"chat_template={template}",
    ]
    path = project.train(*settings).path
    saved = (path / "model/model.safetensors").read_bytes()

    def edit(path, old, new):
        return path, lambda: path.write_text(path.read_text().replace(old, new))

    changes = {
        f"model {model} have changed (model.safetensors)": (
            model / "model.safetensors",
            lambda: change_weights(model),
        ),
        f"model {judge} have": (judge / "model.safetensors", lambda: change_weights(judge)),
        "(config.json)": edit(model / "config.json", "1e-06", "1e-05"),
        f"chat template of {template}": edit(template, "{{ m.role }}:", "{{ m.role }} :"),
        "`data.train` have": edit(project.path / "rows.jsonl", '"1"', '"2"'),
        "`data.eval` have": edit(held_out, '"1"', '"2"'),
    }
    for words, (file, change) in changes.items():
        before = file.read_bytes()
        change()
        assert words in project.refusal(*settings, f"output={path}")
        file.write_bytes(before)
    assert (path / "model/model.safetensors").read_bytes() == saved
    (model / "README.md").write_text("no input")
    assert (
        rollmesh.train(project.recipe, ["device=cpu", *settings, "steps=2", f"output={path}"])[
            "steps"
        ]
        == 2
    )


def test_adapters_are_not_merged_into_a_base_that_changed_during_the_run(project):
    other = shutil.copytree(project.path / "model", project.path / "other")
    change_weights(other)
    names = [str(folder / "model.safetensors") for folder in (other, project.path / "model")]
    project.set_reward(
        "import os\n"
        + REWARD.replace(
            "    return", f"    os.path.exists({names[0]!r}) and os.replace(*{names})\n    return"
        )
    )
    assert "have changed (model.safetensors)" in project.refusal("lora.rank=2")
    assert not (project.path / "run0/model").exists()


def test_a_resumed_run_keeps_its_date_and_its_dtype(project, monkeypatch):
    dated = "{{ strftime_now('%d') }}" + tiny.TEMPLATE
    (project.path / "model/chat_template.jinja").write_text(dated)
    settings = ["data.chat=true", "dtype=auto", "optimizer.lr=0.01"]

    def set_machine(day, has_bfloat16):
        clock = types.SimpleNamespace(now=lambda: datetime.datetime(2030, 1, day))
        monkeypatch.setattr("rollmesh.planning.job.datetime", types.SimpleNamespace(datetime=clock))
        monkeypatch.setattr(core.DeviceCapabilities, "bfloat16_is_faster", has_bfloat16)

    set_machine(17, False)
    unbroken, broken = project.train(*settings, "steps=2"), project.train(*settings)
    assert "17" in unbroken.samples[0]["prompt"]
    set_machine(18, True)
    rollmesh.train(project.recipe, ["device=cpu", *settings, "steps=2", f"output={broken.path}"])
    assert_same_run(broken.path, unbroken)
    fresh = project.train(*settings)
    assert "18" in fresh.samples[0]["prompt"]
    assert json.loads((fresh.path / "plan.json").read_text())["dtype"] == "bfloat16"


def test_edited_code_is_named_and_its_step_recorded(project, capsys):
    (project.path / "helper.py").write_text("MODULUS = 7")
    project.set_reward("from helper import MODULUS\n" + REWARD.replace("7", "MODULUS"))
    path = project.train().path
    rollmesh.train(project.recipe, ["device=cpu", "steps=2", f"output={path}"])
    assert "has changed" not in capsys.readouterr().err
    (project.path / "helper.py").write_text("MODULUS = 11")
    rollmesh.train(project.recipe, ["device=cpu", "steps=3", f"output={path}"])
    said = capsys.readouterr().err
    assert "helper.py has changed" in said
    assert "from step 3" in said
    versions = json.loads((path / "rollmesh.json").read_text())["run"]["code"]
    assert [version["from_step"] for version in versions] == [1, 3]


@pytest.mark.parametrize("role", ["model", "reward.model"])
def test_a_hub_model_is_read_at_the_commit_that_the_run_began_with(project, hub, role):
    folder = project.path / "model" if role == "model" else add_judge(project)
    first = hub.push(folder)
    settings = [f"{role}={NAME}", "lora.rank=2", "optimizer.lr=0.01"]
    unbroken, broken = project.train(*settings, "steps=2"), project.train(*settings)
    change_weights(folder)
    hub.push(folder)
    shutil.rmtree(project.path / "cache")
    assert project.train(*settings).samples != broken.samples
    rollmesh.train(project.recipe, ["device=cpu", *settings, "steps=2", f"output={broken.path}"])
    assert_same_run(broken.path, unbroken)
    if role == "model":
        assert project.train(*settings, f"revision={first}").samples == broken.samples
        assert "at revision v9" in project.refusal(*settings, "revision=v9")


def test_a_trained_model_is_evaluated_against_the_revision_that_it_started_from(project, hub):
    first = hub.push(project.path / "model")
    change_weights(project.path / "model")
    hub.push(project.path / "model")
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    settings = {"algorithm": "dpo", "train_data": pairs, "eval_data": pairs, "revision": first}
    trainer = rollmesh.Trainer(NAME, steps=1, device="cpu", output=project.path / "a", **settings)
    assert trainer.train()["eval_loss_after"] == pytest.approx(trainer.evaluate()["loss"])
    with pytest.raises(rollmesh.InputError, match="Set `reference_revision` to that"):
        rollmesh.Trainer(NAME, reference=NAME, **settings)
