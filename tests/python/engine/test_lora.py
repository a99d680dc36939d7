"""LoRA against PEFT."""

import copy
import json

import peft
import pytest
import safetensors
import torch

import tiny
import truth
from projects import DP2_PP2

LORA = "lora={rank: 3, alpha: 5}"
STEPS = ("steps=3", "loss.kl=0.2", "optimizer={name: sgd, lr: 1}")


def with_adapter(model, run):
    return peft.PeftModel.from_pretrained(
        copy.deepcopy(model), run.path / "adapter", is_trainable=True
    ).eval()


def replay(project, run):
    model = with_adapter(project.model, project.train(LORA, "optimizer.lr=0"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    truth.replay(run, model, torch.optim.SGD(trained), kl=0.2)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lora_training_matches_peft(project, train, family):
    project.set_model(family)
    run = train(LORA, *STEPS, "placement.train.reuse_tokens=0")
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0, 0]
    replay(project, run)


@pytest.mark.parametrize(
    "placement",
    [
        "train: {dp: 1, tp: 3, offload: true}, generate: {dp: 1, pp: 2, offload: true}",
        "train: {dp: 2, tp: 2, shard_weights: true, recompute: true}, reference: {workers: [7], "
        "offload: true}",
        f"train: {DP2_PP2}, generate: {{workers: [4, 5, 6, 7], tp: 4}}",
    ],
)
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma3"])
def test_lora_training_matches_peft_in_any_placement(project, workers, family, placement):
    project.set_model(family)
    replay(project, project.train(LORA, *STEPS, f"placement={{{placement}}}", on=workers))


@pytest.mark.quick
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_export_is_a_merged_model_and_a_peft_adapter(project, kernels):
    settings = (LORA, "optimizer.lr=0.05", f"kernels={kernels}")
    run = project.train(*settings)

    def names(folder):
        with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
            return file.keys()

    assert names(run.path / "model") == names(project.path / "model")
    config = json.loads((run.path / "adapter/adapter_config.json").read_text())
    assert len(config["target_modules"]) == 7
    later = [
        sample for sample in project.train(*settings, "steps=2").samples if sample["step"] == 2
    ]
    for model in (run.model(), with_adapter(project.model, run)):
        truth.Maths().prepare(later, lambda _, model=model: model)
    with pytest.raises(AssertionError):
        truth.Maths().prepare(later, lambda _: project.model)


def test_bfloat16_has_no_logprob_gap_and_merges_into_the_unrounded_base(project):
    run = project.train(LORA, "dtype=bfloat16", "steps=3", "optimizer.lr=0.01")
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0, 0]
    expected = with_adapter(project.model, run).merge_and_unload()
    torch.testing.assert_close(run.model().state_dict(), expected.state_dict())


def test_a_reward_models_adapter_has_its_head(project, train):
    project.set_rows([{"prompt": "a", "chosen": "bc", "rejected": "d"}])
    run = train(LORA, "algorithm=reward", "reward=null", "steps=3", "optimizer.lr=0.01")
    ids = torch.tensor([tiny.encode("abc")])
    adapted = with_adapter(tiny.make_classifier(project.model), run)
    torch.testing.assert_close(adapted(ids).logits, run.classifier()(ids).logits)
    assert run.metrics[-1]["loss"] < 0.6
