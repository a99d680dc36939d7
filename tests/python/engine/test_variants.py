"""The families that vary Llama's layer, and the kinds of RoPE, against transformers."""

import json

import pytest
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

IDS = tiny.encode(tiny.ALPHABET * 3)


def logits_error(project, ids=IDS, kernels="auto", bfloat16=False, limit=None):
    folder = project.path / "model"
    logits = our_logits(
        folder, ids=ids, kernels=kernels, bfloat16=bfloat16, sequence_limit=limit or len(ids)
    )
    with torch.no_grad():
        expected = project.model(torch.tensor([ids])).logits[0]
    errors = (logits - expected).abs().amax(1) / expected.abs().max()
    # Rounding to bfloat16 may send a few tokens to other experts.
    may_reroute = bfloat16 and Pretrained(str(folder)).model.has_experts
    return errors.quantile(0.95 if may_reroute else 1).item()


@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_logits_match_transformers(project, family):
    project.set_model(family)
    assert logits_error(project) < 1e-5
    assert logits_error(project, kernels="reference") < 1e-5
    assert logits_error(project, bfloat16=True) < 5e-2


@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_a_grpo_step_matches_autograd_alone_and_in_a_mixed_layout(project, workers, family):
    project.set_model(family)
    settings = (LARGE_STEP, "sampling.top_k=20")
    run = project.train(*settings, "placement.train.reuse_tokens=90")
    assert run.metrics[0]["logprob_gap"] == 0
    assert run.metrics[0]["reused_tokens"] > 0
    assert_gradient_of_autograd(project, run, sampling={"top_k": 20})
    sampler = {"workers": [6, 7], "tp": 2}
    assert_same_in_mixed_layout(project, workers, run, *settings, generate=sampler)


@pytest.mark.parametrize("family", ["phi3", "olmo2"])
def test_lora_training_matches_peft(project, family):
    project.set_model(family)
    lora = "lora={rank: 3, alpha: 5}"
    run = project.train(lora, "steps=2", "optimizer={name: sgd, lr: 1}")
    assert_lora_steps_of_peft(project, run, project.train(lora, "optimizer.lr=0"))


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"truncate": False, "beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.4},
        {"mscale": 3, "mscale_all_dim": 0.7},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        {"rope_type": "longrope", "short_factor": [1] * 5, "long_factor": [1, 2, 3, 5, 8]},
    ],
    ids=str,
)
def test_each_kind_of_rope_matches_transformers(project, rope):
    yarn = tiny.VARIANTS["olmo3"][1]["rope_scaling"]
    project.set_model("qwen2", {"rope_parameters": yarn | rope})
    assert logits_error(project) < 1e-5


def test_longrope_takes_the_short_or_the_long_frequencies_from_the_longest_sequence(project):
    project.set_model("phi3")
    assert logits_error(project, IDS[:64]) < 1e-5
    assert logits_error(project, IDS[:65]) < 1e-5
    assert logits_error(project, IDS[:64], limit=65) > 1e-2


def test_a_job_that_may_outgrow_longropes_context_has_the_long_frequencies_throughout(project):
    project.set_model("phi3")
    run = project.train("sampling.max_new_tokens=40")
    assert run.metrics[0]["logprob_gap"] == 0
    assert "sequence_limit" not in (run.path / "model/config.json").read_text()
    rope = project.model.config.rope_parameters
    always_long = tiny.make_model(
        "phi3", rope_parameters=rope | {"short_factor": rope["long_factor"]}
    )
    truth.Maths().prepare(run.samples, lambda _: always_long)


def test_a_resumed_run_keeps_longropes_frequencies_or_is_refused(project):
    project.set_model("phi3")
    (project.path / "long.jsonl").write_text(json.dumps({"prompt": "a" * 70}))
    settings = (f"output={project.path / 'run'}", "device=cpu", "checkpoint.every=1")
    rollmesh.train(project.recipe, settings)
    longer = ("steps=2", f"data.eval={project.path / 'long.jsonl'}")
    with pytest.raises(rollmesh.InputError, match="frequencies for up to 64 tokens"):
        rollmesh.train(project.recipe, (*settings, *longer))


def test_yarn_extends_the_context(project):
    yarn = tiny.VARIANTS["olmo3"][1]["rope_scaling"]
    project.set_model("qwen2", {"rope_parameters": yarn, "max_position_embeddings": 32})
    assert Pretrained(str(project.path / "model")).model.max_positions == 128


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, "rope_type"),
        ("phi3", {"short_factor": [0] * 6}, "short_factor"),
    ],
)
def test_a_rope_that_is_not_computed_is_refused_by_name(project, family, change, named):
    project.set_model(family)
    project.edit_json("config.json", rope_parameters=project.model.config.rope_parameters | change)
    with pytest.raises(rollmesh.InputError, match=named):
        Pretrained(str(project.path / "model"))
