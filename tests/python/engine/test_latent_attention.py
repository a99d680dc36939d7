"""Latent attention, against transformers and PEFT. test_variants.py has DeepSeek's usual form."""

import json

import pytest
import torch

import rollmesh
import tiny
import truth
from hosted import our_logits
from kernel_checks import BFLOAT16, FLOAT32
from latent_checks import check_head_linear, check_latent_attention
from projects import PLAIN_STEP
from rollmesh._engine import core
from rollmesh.models.pretrained import Pretrained
from step_checks import assert_lora_steps_of_peft

IDS = tiny.encode(tiny.ALPHABET)
LORA = "lora={rank: 3, alpha: 5, experts: false}"
# Both calls split the heads, and the samples of a prompt take several micro-batches.
MIXED = "placement=" + json.dumps(
    {
        "train": {"workers": [0, 1, 2], "tp": 3, "micro_batch_tokens": 48},
        "generate": {"workers": [3, 4], "tp": 2},
    }
)
FULL_RANK_QUERY = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("variant", ["auto", "portable"])
def test_the_kernels_are_right_and_have_the_same_bits_in_any_batch(variant, dtype):
    kernels = core.open_kernels(torch.device("cpu"), variant)
    check_head_linear(kernels, "cpu", dtype)
    # The heads of one token fill more than a panel of the attention kernel.
    check_latent_attention(kernels, "cpu", dtype, heads=70, latent=24, rope=6)


def test_a_full_rank_query_trains_as_in_transformers(project, workers):
    project.set_model("deepseek_v3", FULL_RANK_QUERY)
    run = project.train(PLAIN_STEP, MIXED, on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), max_norm=1e9)


def test_lora_trains_merges_and_is_served_as_in_peft(project, workers):
    project.set_model("deepseek_v3")
    run = project.train(LORA, "steps=2", "optimizer={name: sgd, lr: 1}", MIXED, on=workers)
    untrained = project.train(LORA, "optimizer.lr=0", on=workers)
    trained = assert_lora_steps_of_peft(project, run, untrained)
    assert any("kv_b_proj.lora_A" in name for name in trained)
    served = our_logits(project.path / "model", ids=IDS, adapter=run.path / "adapter")
    assert truth.relative_error(served, run.model()(torch.tensor([IDS])).logits[0]) < 1e-5


@pytest.mark.parametrize("settings", [(), (LORA,)], ids=["full", "lora"])
def test_bfloat16_has_no_logprob_gap(project, workers, settings):
    project.set_model("deepseek_v3")
    run = project.train(
        "dtype=bfloat16", "steps=2", "optimizer.lr=0.01", *settings, MIXED, on=workers
    )
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_key_value_heads", 2),
        ("scoring_func", "softmax"),
        ("moe_layer_freq", 2),
        ("rope_interleave", None),
        ("n_group", 2),
        ("topk_group", 4),
    ],
)
def test_a_config_that_is_not_computed_is_refused_by_name(project, key, value):
    project.set_model("deepseek_v3")
    project.edit_json("config.json", **{key: value})
    with pytest.raises(rollmesh.InputError, match=key):
        Pretrained(str(project.path / "model"))
