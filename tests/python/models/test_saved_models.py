"""What a run saves behaves in transformers and PEFT as it did here."""

import json
import resource

import peft
import pytest
import torch
import transformers

import tiny
from hub import NAME, open_hub
from rollmesh.models.pretrained import Pretrained

PAIRS = [{"prompt": "a", "chosen": "bcd ef", "rejected": "g"}]
REWARD_MODEL = ("algorithm=reward", "reward=null", "optimizer.lr=0.01")


@pytest.mark.parametrize("lora", [(), ("lora.rank=2",)], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_model_scores_alike_alone_padded_and_in_a_pipeline(project, family, lora):
    project.set_model(family, pad="</s>")
    project.edit_json(
        "config.json", pad_token_id=tiny.EOS, problem_type="multi_label_classification"
    )
    project.set_rows(PAIRS)
    run = project.train(*REWARD_MODEL, f"data.eval={project.path / 'rows.jsonl'}", *lora)
    folder = run.path / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [f"a{PAIRS[0][key]}</s>" for key in ("chosen", "rejected")]
    models = [run.classifier()]
    if lora:
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "adapter")
        models.append(
            peft.AutoPeftModelForSequenceClassification.from_pretrained(
                run.path / "adapter", num_labels=1, pad_token_id=tokenizer.pad_token_id
            )
        )
    alone = torch.cat([models[0](**tokenizer(t, return_tensors="pt")).logits for t in texts])
    loss = -torch.nn.functional.logsigmoid(alone[0] - alone[1]).item()
    assert loss == pytest.approx(run.result["eval_loss_after"], abs=1e-5)
    for model in models:
        padded = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        torch.testing.assert_close(padded, alone)
    piped = transformers.pipeline("text-classification", str(folder), device="cpu")(texts)
    assert [each["score"] for each in piped] == pytest.approx(alone.flatten().tolist(), abs=1e-5)


def test_a_saved_config_describes_the_saved_weights(project):
    project.edit_json("config.json", architectures=None, dtype=None, torch_dtype="float16")
    run = project.train("algorithm=ppo", "save_dtype=bfloat16")
    checkpoint = run.path / "checkpoints/step-00000001"
    for folder, kind, dtype in [
        (run.path / "model", "LlamaForCausalLM", torch.bfloat16),
        (checkpoint, "LlamaForCausalLM", torch.float32),
        (checkpoint / "critic", "LlamaForSequenceClassification", torch.float32),
    ]:
        assert json.loads((folder / "config.json").read_text())["architectures"] == [kind]
        model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
        assert model.dtype == dtype
        assert not any(found.values())


def test_an_adapter_names_the_commit_of_its_base(project, monkeypatch):
    with open_hub(monkeypatch, project.path / "cache") as hub:
        commit = hub.push(project.path / "model")
        run = project.train(f"model={NAME}", "lora.rank=1")
    config = peft.PeftConfig.from_pretrained(run.path / "adapter")
    assert (config.base_model_name_or_path, config.revision) == (NAME, commit)


@pytest.mark.parametrize("room", [100, 10_000], ids=["config", "weights"])
def test_a_full_disk_is_an_os_error(project, room):
    source = Pretrained(str(project.path / "model"))
    (project.path / "saved").mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with source.open_weights() as weights, pytest.raises(OSError, match="too large"):
            source.save(weights, "float32", project.path / "saved", scalar_head=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
