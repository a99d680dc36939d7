"""Models with gated delta nets, against transformers and PEFT."""

import pytest
import safetensors.torch
import torch

import rollmesh
import tiny
import truth
from hosted import our_logits
from rollmesh.models.pretrained import Pretrained
from step_checks import (
    LARGE_STEP,
    assert_gradient_of_autograd,
    assert_lora_steps_of_peft,
    assert_same_in_mixed_layout,
)

NO_ATTENTION = {"layer_types": ["linear_attention"] * 3}


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_logits_match_transformers(project, family):
    project.set_model(family)
    expected = project.model(torch.tensor([tiny.encode(tiny.ALPHABET)])).logits[0]
    assert truth.relative_error(our_logits(project.path / "model"), expected) < 1e-5


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_grpo_step_matches_autograd_alone_and_in_a_mixed_layout(project, workers, family):
    project.set_model(family)
    run = project.train(LARGE_STEP, "placement.train.reuse_tokens=0")
    assert run.metrics[0]["logprob_gap"] == 0
    assert_gradient_of_autograd(project, run)
    # The sampler's ranks hold unequal numbers of heads.
    sampler = {"workers": [4, 5, 6, 7], "tp": 2, "pp": 2}
    assert_same_in_mixed_layout(project, workers, run, LARGE_STEP, generate=sampler)


def test_the_reference_kernels_give_the_gradient_of_autograd(project):
    project.set_model("qwen3_5")
    assert_gradient_of_autograd(project, project.train(LARGE_STEP, "kernels=reference"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("sizes", "dtype", "tokens"), [({}, "bfloat16", 48), (NO_ATTENTION, "float32", 500)]
)
def test_reusing_the_samplers_activations_changes_no_bit(project, sizes, dtype, tokens):
    project.set_model("qwen3_5", sizes)
    settings = [f"dtype={dtype}", f"placement.train.micro_batch_tokens={tokens}", "loss.kl=0.1"]
    none, some, everything = (
        project.train(*settings, f"placement.train.reuse_tokens={reused}")
        for reused in (0, 90, 1000)
    )
    assert 0 < some.metrics[0]["reused_tokens"] < everything.metrics[0]["reused_tokens"]
    for run in none, some, everything:
        assert run.metrics[0]["logprob_gap"] == 0
        assert run.samples == none.samples
        assert torch.equal(run.change(project.model), none.change(project.model))


def test_samples_do_not_depend_on_chunks_preemption_or_the_prefix_cache(project):
    project.set_model("qwen3_5")
    project.set_rows([{"prompt": tiny.ALPHABET[:35] + end} for end in ("a", "bc", "d" * 20, "e")])

    def bits(*settings):
        run = project.train("sampling={max_new_tokens: 40, ignore_eos: true}", *settings)
        assert run.metrics[0]["logprob_gap"] == 0
        return {(s["row"], s["sample"]): (s["completion_ids"], s["logprobs"]) for s in run.samples}

    roomy, cramped = bits(), "placement.generate={micro_batch_tokens: 7, cache_tokens: 160}"
    assert bits(cramped) == roomy
    assert bits(cramped, "batch.samples=1").items() <= roomy.items()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_lora_training_matches_peft(project, workers, family):
    project.set_model(family)
    lora = "lora={rank: 3, alpha: 5}"
    layout = "placement={train: {workers: [0, 1], tp: 2}, generate: {workers: [2]}}"
    run = project.train(lora, "steps=2", "optimizer={name: sgd, lr: 1}", layout, on=workers)
    assert_lora_steps_of_peft(project, run, project.train(lora, "optimizer.lr=0"))


def test_the_layers_for_multi_token_prediction_are_carried_over(project):
    project.set_model("qwen3_5")
    path = project.path / "model/model.safetensors"
    source = safetensors.torch.load(path.read_bytes()) | {"mtp.fc.weight": torch.rand(2, 3)}
    safetensors.torch.save_file(source, path)
    saved = safetensors.torch.load_file(project.train().path / "model/model.safetensors")
    assert {name: each.shape for name, each in saved.items()} == {
        name: each.shape for name, each in source.items()
    }
    assert saved["mtp.fc.weight"].equal(source["mtp.fc.weight"])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "gelu_new"),
        ("linear_num_key_heads", 4),
        ("linear_conv_kernel_dim", 9),
        ("linear_key_head_dim", 512),
    ],
)
def test_a_delta_net_that_is_not_computed_is_refused_by_name(project, key, value):
    project.set_model("qwen3_5")
    project.edit_json("config.json", **{key: value})
    with pytest.raises(rollmesh.InputError, match=key):
        Pretrained(str(project.path / "model"))
