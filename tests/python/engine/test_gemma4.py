"""Gemma 4's layers that share keys and values, and its per-layer inputs.

test_variants.py compares its logits and gradients with those of transformers.
"""

import json

import pytest
import safetensors.torch
import torch

import rollmesh
import tiny
import truth
from hosted import our_logits
from projects import PLAIN_STEP
from rollmesh.models.pretrained import Pretrained
from step_checks import assert_lora_steps_of_peft

IDS = tiny.encode(tiny.ALPHABET)


def test_reusing_the_samplers_activations_changes_no_bit(project):
    project.set_model("gemma4")
    settings = ("dtype=bfloat16", "optimizer.lr=0.01", "placement.train.micro_batch_tokens=60")
    none, some, everything = (
        project.train(*settings, f"placement.train.reuse_tokens={tokens}")
        for tokens in (0, 90, 1000)
    )
    assert 0 < some.metrics[0]["reused_tokens"] < everything.metrics[0]["reused_tokens"]
    for run in (none, some, everything):
        assert run.metrics[0]["logprob_gap"] == 0
        assert torch.equal(run.change(project.model), none.change(project.model))


def test_per_layer_inputs_pass_through_every_stage_of_a_pipeline(project, workers):
    project.set_model("gemma4", {"num_kv_shared_layers": 1, "tie_word_embeddings": False})
    settings = (PLAIN_STEP, "loss.kl=0.1")
    layout = {"workers": list(range(6)), "dp": 2, "pp": 3, "shard_weights": True}
    placement = json.dumps({"train": layout, "generate": {"workers": [4, 5, 6, 7], "pp": 4}})
    alone, run = (
        project.train(*settings),
        project.train(*settings, f"placement={placement}", on=workers),
    )
    assert run.samples == alone.samples
    assert run.metrics[0]["logprob_gap"] == run.metrics[0]["kl"] == 0
    assert truth.relative_error(run.change(project.model), alone.change(project.model)) < 1e-5


def test_a_pipeline_that_would_part_layers_from_their_keys_is_refused(project, workers):
    project.set_model("gemma4")
    with pytest.raises(
        rollmesh.InputError, match="share keys and values, so it has at most 2 stages"
    ):
        project.train("placement.train={workers: [0, 1, 2], pp: 3}", on=workers)


def test_lora_training_matches_peft_and_leaves_the_layer_scalars(project):
    project.set_model("gemma4")
    lora = "lora={rank: 3, alpha: 5}"
    run = project.train(lora, "steps=2", "optimizer={name: sgd, lr: 0.1}")
    assert_lora_steps_of_peft(project, run, project.train(lora, "optimizer.lr=0"))
    torch.testing.assert_close(
        dict(run.model().named_buffers()), dict(project.model.named_buffers())
    )


def test_a_checkpoint_may_hold_the_unused_projections_of_a_sharing_layer(project):
    project.set_model("gemma4")
    folder = project.path / "model"
    expected = our_logits(folder, ids=IDS)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(32, 40)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert our_logits(folder, ids=IDS).equal(expected)


@pytest.mark.parametrize(
    "change",
    [
        {"per_layer_config": {"1": {"intermediate_size": 8}}},
        {"num_kv_shared_layers": 4},
        {"vocab_size_per_layer_input": 5},
    ],
    ids=str,
)
def test_a_config_that_is_not_computed_is_refused_by_name(project, change):
    project.set_model("gemma4")
    project.edit_json("config.json", **change)
    with pytest.raises(rollmesh.InputError, match=next(iter(change))):
        Pretrained(str(project.path / "model"))
