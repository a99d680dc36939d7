"""A checkpoint that holds more than a language model trains as text, and is saved whole."""

import dataclasses
import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import rollmesh
import tiny
import truth
from hosted import our_logits
from projects import Run, read_tensors
from rollmesh.distributed.image_encoder import _load_tower
from rollmesh.models import config_keys
from rollmesh.models.pretrained import Pretrained

IDS = tiny.encode(tiny.ALPHABET)
PROCESSOR = '{"image_processor_type": "SiglipImageProcessor"}'
LORA = ("lora.rank=2", "optimizer.lr=0.05")


def set_model(project, model_type, *, save_original_format=True):
    """Saves a model whose tower is in float16, which no run would choose."""
    folder = project.path / "model"
    project.model = tiny.make_multimodal(model_type)
    project.model.save_pretrained(folder, save_original_format=save_original_format)
    tensors = read_tensors(folder)
    tower = {name: t.half() for name, t in tensors.items() if "vis" in name}
    assert tower
    safetensors.torch.save_file(tensors | tower, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return tensors | tower


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def their_logits(model):
    return model(input_ids=torch.tensor([IDS])).logits[0]


def assert_whole(folder, source):
    saved = read_tensors(folder)
    assert saved.keys() == source.keys()
    for name, tensor in source.items():
        if "vis" in name or "connector" in name or "projector" in name:
            torch.testing.assert_close(saved[name], tensor, rtol=0, atol=0)
        elif "o_proj.weight" in name:
            assert not saved[name].float().equal(tensor), name
    assert (folder / "preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize("model_type", tiny.MULTIMODAL)
def test_a_multimodal_model_trains_as_text_and_keeps_its_other_parts(project, model_type):
    source = set_model(project, model_type)
    logits = our_logits(project.path / "model")
    assert truth.relative_error(logits, their_logits(project.model)) < 1e-5
    run = project.train(*LORA)
    assert run.metrics[0]["logprob_gap"] == 0
    assert_whole(run.path / "model", source)
    merged = their_logits(load(run.path / "model"))
    assert truth.relative_error(merged, logits) > 1e-2
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    assert type(adapted.get_base_model()) is type(project.model)
    assert not any("vis" in name and "lora" in name for name in adapted.state_dict())
    assert truth.relative_error(their_logits(adapted), merged) < 1e-5
    served = our_logits(project.path / "model", run.path / "adapter")
    assert truth.relative_error(served, merged) < 1e-5


@pytest.mark.parametrize("model_type", tiny.MULTIMODAL)
def test_every_key_of_the_outer_config_is_classified(model_type):
    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    listed = frozenset().union(*config_keys.list_model_keys(model_type))
    assert {key for key in declared - listed if not key.startswith("_")} == set()


@pytest.mark.parametrize("original", [True, False])
def test_both_namings_of_gemma_3_are_read_and_kept(project, original):
    source = set_model(project, "gemma3", save_original_format=original)
    prefix = "language_model.model." if original else "model.language_model."
    assert f"{prefix}norm.weight" in source
    run = project.train("optimizer.lr=0.05", "save_dtype=bfloat16")
    assert_whole(run.path / "model", source)
    assert read_tensors(run.path / "model")[f"{prefix}norm.weight"].dtype == torch.bfloat16
    assert load(run.path / "model").config.text_config.dtype == torch.bfloat16


def delete_source_while_training(project):
    project.set_reward(
        "import shutil\n"
        "def score(completion_ids, **_):\n"
        f"    shutil.rmtree({str(project.path / 'model')!r}, ignore_errors=True)\n"
        "    return [sum(ids) % 7 for ids in completion_ids]\n"
    )


def test_a_resumed_run_saves_the_whole_model_even_if_its_source_disappears(project):
    source = set_model(project, "gemma3")
    run = project.train("optimizer.lr=0.05")
    delete_source_while_training(project)
    rollmesh.train(
        project.recipe, [f"output={run.path}", "device=cpu", "optimizer.lr=0.05", "steps=2"]
    )
    assert not (project.path / "model").exists()
    assert len(Run(run.path, None).metrics) == 2
    assert_whole(run.path / "model", source)


def test_a_lora_run_whose_base_disappears_is_an_error(project):
    set_model(project, "gemma3")
    delete_source_while_training(project)
    assert "model have changed" in project.refusal(*LORA)
    assert not list(project.path.glob("run*/model/*"))


def test_a_source_that_is_overwritten_during_a_run_is_an_error(project):
    set_model(project, "gemma3")
    project.set_reward(
        "def score(completion_ids, **_):\n"
        f"    with open({str(project.path / 'model/model.safetensors')!r}, 'r+b') as file:\n"
        "        file.seek(-4, 2)\n"
        "        file.write(b'1234')\n"
        "    return [sum(ids) % 7 for ids in completion_ids]\n"
    )
    assert "model.safetensors changed" in project.refusal()
    assert not list(project.path.glob("run*/model/*"))


def test_an_adapter_on_the_vision_tower_is_refused(project):
    set_model(project, "gemma3")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(project.model, config).save_pretrained(project.path / "adapter")
    with pytest.raises(rollmesh.InputError, match="vision_tower"):
        our_logits(project.path / "model", project.path / "adapter")


@pytest.mark.parametrize(
    ("key", "value"), [("attention_chunk_size", 4), ("hidden_activation", "relu")]
)
def test_an_unsupported_key_of_the_text_config_is_refused_by_name(project, key, value):
    set_model(project, "gemma3")
    config = json.loads((project.path / "model/config.json").read_text())
    project.edit_json("config.json", text_config=config["text_config"] | {key: value})
    with pytest.raises(rollmesh.InputError, match=key):
        our_logits(project.path / "model")


def test_a_reward_model_needs_a_classifier_class_and_a_critic_does_not(project):
    set_model(project, "gemma3")
    shutil.copy(project.path / "rows.jsonl", project.path / "prompts.jsonl")
    project.set_rows([{"prompt": "a", "chosen": " b c", "rejected": " d"}] * 4)
    settings = ("algorithm=reward", "reward=[]", "batch={rows: 4}", "sampling={}")
    classifier = project.train(*settings).classifier()
    assert classifier.config.text_config.pad_token_id == tiny.PAD
    assert classifier.score.weight.any()

    set_model(project, "idefics3")
    assert "no sequence classifier for idefics3" in project.refusal(*settings)
    settings = ["algorithm=ppo", f"data.train={project.path / 'prompts.jsonl'}"]
    run = project.train(*settings)
    rollmesh.train(project.recipe, [f"output={run.path}", "device=cpu", *settings, "steps=2"])
    assert len(Run(run.path, None).metrics) == 2


def test_a_vision_towers_config_chooses_no_kernel(tmp_path):
    tiny.make_multimodal("gemma3").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for section in (config, config["vision_config"]):
        section["attn_implementation"] = "some_kernel"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Pretrained(str(tmp_path)).config.vision_config._attn_implementation is None
    assert _load_tower(str(tmp_path), "main", torch.float32)
