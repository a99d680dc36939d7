"""Adapters, checkpoints and runs' folders in the place of a model."""

import copy
import json
import shutil

import pytest
import torch
import transformers

import rollmesh
import tiny
from hub import NAME
from locations import SUPPORT
from peft_adapters import IDS, assert_same_logits, save_adapter
from rollmesh.config.recipe import Settings
from rollmesh.models.adapters import LoraAdapter
from rollmesh.models.pretrained import Pretrained
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job
from rollmesh.trainer.export import export_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TABLES = ["embed_tokens", "lm_head"]


def merge(name, folder, kind=transformers.AutoModelForCausalLM):
    export_model(Settings(model=str(name)), folder)
    return kind.from_pretrained(folder)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (None, {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "modules_to_save": ["norm"]}),
        (None, {"modules_to_save": ["lm_head"]}),
        (None, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        (
            None,
            {"modules_to_save": ["embed_tokens"], "trainable_token_indices": {"lm_head": [9, 4]}},
        ),
        (50, {"modules_to_save": TABLES}),
        (50, {"trainable_token_indices": [49, 5]}),
        (tiny.KNOWN_IDS, {}),
    ],
)
def test_pefts_adapter_is_the_model_that_peft_computes(project, rows, settings):
    base = copy.deepcopy(project.model)
    base.resize_token_embeddings(rows, mean_resizing=False)
    expected = save_adapter(project, base, **settings)
    assert_same_logits(merge(project.path / "adapter", project.path / "merged"), expected)


def test_an_adapter_on_the_hub_has_its_base_at_the_revision_that_it_names(project, hub):
    base = hub.push(project.path / "model")
    expected = save_adapter(project)
    path = project.path / "adapter/adapter_config.json"
    names = {"base_model_name_or_path": NAME, "revision": base}
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    adapter = hub.push(project.path / "adapter")
    assert_same_logits(merge("team/adapter", project.path / "merged"), expected)
    job = Job(Settings(model="team/adapter"), ClusterSpec("1x1xH100"))
    assert sorted(job.list_commits().values()) == sorted([base, adapter])


def test_an_old_run_that_has_moved_means_its_model_and_else_its_newest_checkpoint(tmp_path):
    shutil.unpack_archive(SUPPORT / "format_1.tar.gz", tmp_path)
    for name in ("lora", "dpo"):
        expected = merge(tmp_path / name, tmp_path / f"{name}-model")
        shutil.rmtree(tmp_path / name / "model")
        assert_same_logits(merge(tmp_path / name, tmp_path / f"{name}-checkpoint"), expected)
    shutil.rmtree(tmp_path / "dpo/checkpoints")
    with pytest.raises(rollmesh.InputError, match="has saved no model and no checkpoint"):
        merge(tmp_path / "dpo", tmp_path / "nothing")


def test_an_adapter_that_grew_the_vocabulary_trains_on_whole_or_as_an_adapter(project, monkeypatch):
    monkeypatch.chdir(project.path)
    (project.path / "chat.jinja").write_text(tiny.TEMPLATE + "<end>")
    project.set_rows([{"prompt": "a", "completion": "b"}])
    sft = ("algorithm=sft", "reward=null", "optimizer.lr=0.1")
    first = project.train(*sft, "lora.rank=2", "eos_token=<end>", "chat_template=chat.jinja")
    for lora in ("null", "{}"):
        second = project.train(
            *sft, f"model={first.path}/adapter", f"lora={lora}", "optimizer.lr=0"
        )
        assert_same_logits(second.model(), first.model())


def test_a_classifiers_adapter_is_a_reward_model(project, monkeypatch):
    monkeypatch.chdir(project.path)
    classifier = tiny.make_classifier(project.model)
    expected = save_adapter(project, classifier, task_type="SEQ_CLS")
    kind = transformers.AutoModelForSequenceClassification
    merged = merge(project.path / "adapter", project.path / "merged", kind)
    torch.testing.assert_close(merged(IDS).logits, expected(IDS).logits)
    run = project.train("reward=[{model: adapter}, {model: merged, weight: -1}]")
    assert run.column("reward") == pytest.approx([0] * 16, abs=1e-5)


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_base_is_the_reference_only_under_an_adapter_that_changes_nothing(project, is_trained):
    save_adapter(project, is_trained=is_trained)
    job = Job(Settings(model=str(project.path / "adapter"), lora={}), ClusterSpec("1x1xH100"))
    assert job.is_base_the_reference != is_trained


def test_an_adapter_without_its_base_or_with_whole_modules_in_a_shared_server_is_refused(project):
    save_adapter(project, modules_to_save=["norm"])
    with pytest.raises(rollmesh.InputError, match=r"all of model\.norm.*Serve it as the MODEL"):
        LoraAdapter(str(project.path / "adapter"), Pretrained(str(project.path / "model")))
    shutil.rmtree(project.path / "model")
    with pytest.raises(rollmesh.InputError, match=r"is not there.*base_model_name_or_path"):
        merge(project.path / "adapter", project.path / "merged")
