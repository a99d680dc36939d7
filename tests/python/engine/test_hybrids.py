"""Models with gated delta nets, against transformers and PEFT."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch

import rollmesh
import tiny
import truth
from hosted import our_logits
from rollmesh.models.pretrained import Pretrained

# The SGD step is so large that rounding the weights barely affects the recovered gradient.
RATE = 1024
STEP = f"optimizer={{name: sgd, lr: {RATE}, max_grad_norm: 0}}"
NO_ATTENTION = {"layer_types": ["linear_attention"] * 3}


def assert_gradient_of_autograd(project, run):
    maths = truth.Maths()
    maths.policy_loss(project.model, maths.prepare(run.samples, lambda _: project.model)).backward()
    trained = dict(run.model().named_parameters())
    norm = torch.cat([p.grad.flatten() for p in project.model.parameters()]).norm()
    for name, start in project.model.named_parameters():
        error = ((start - trained[name]) / RATE - start.grad).norm()
        assert error < 1e-4 * start.grad.norm() + 1e-7 * norm, name


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_logits_match_transformers(project, family):
    project.set_model(family)
    expected = project.model(torch.tensor([tiny.encode(tiny.ALPHABET)])).logits[0]
    assert truth.relative_error(our_logits(project.path / "model"), expected) < 1e-5


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_grpo_step_matches_autograd_alone_and_in_a_mixed_layout(project, workers, family):
    project.set_model(family)
    run = project.train(STEP, "placement.train.reuse_tokens=0")
    assert run.metrics[0]["logprob_gap"] == 0
    assert_gradient_of_autograd(project, run)

    # The groups span micro-batches, and the sampler's ranks hold unequal numbers of heads.
    placement = {
        "train": {
            "workers": list(range(6)),
            "tp": 3,
            "pp": 2,
            "micro_batch_tokens": 48,
            "recompute": True,
        },
        "generate": {"workers": [4, 5, 6, 7], "tp": 2, "pp": 2},
    }
    mixed = project.train(STEP, f"placement={json.dumps(placement)}", on=workers)
    assert mixed.metrics[0]["logprob_gap"] == 0
    assert mixed.column("completion_ids") == run.column("completion_ids")
    assert truth.relative_error(mixed.change(project.model), run.change(project.model)) < 1e-5


def test_the_reference_kernels_give_the_gradient_of_autograd(project):
    project.set_model("qwen3_5")
    assert_gradient_of_autograd(project, project.train(STEP, "kernels=reference"))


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
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    start = project.train(lora, "optimizer.lr=0").path / "adapter"
    model = peft.PeftModel.from_pretrained(copy.deepcopy(project.model), start, is_trainable=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    truth.replay(run, model.eval(), torch.optim.SGD(trained))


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
