"""Every model family's logits and gradients, against transformers."""

import json

import pytest
import torch
import transformers

import tiny
import truth
from hosted import our_logits
from projects import SIMILAR_ROWS
from rollmesh._engine import core
from step_checks import LARGE_STEP, assert_gradient_of_autograd

BEST_KERNELS, *OTHER_KERNELS = core.available_kernels(torch.device("cpu"))
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BACK_ENDS = [
    pytest.param("cpu", BEST_KERNELS, marks=pytest.mark.quick),
    *(("cpu", name) for name in OTHER_KERNELS),
    pytest.param("cuda", "auto", marks=NEEDS_GPU),
]


@torch.no_grad()
def their_logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("device", "kernels"), BACK_ENDS)
def test_logits_match_transformers(project, family, device, kernels):
    project.set_model(family)
    ids = tiny.encode(tiny.ALPHABET * 3)
    expected = their_logits(project.model, ids)
    # Rounding to bfloat16 sends a few tokens to other experts.
    rounded = 0.1 if hasattr(project.model.config, "num_experts_per_tok") else 5e-2
    for bfloat16, tolerance in ((False, 1e-5), (True, rounded)):
        logits = our_logits(
            project.path / "model", ids=ids, device=device, kernels=kernels, bfloat16=bfloat16
        )
        assert truth.relative_error(logits, expected) < tolerance


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("device", "kernels"), BACK_ENDS)
def test_the_grpo_gradient_matches_autograd(project, family, device, kernels):
    project.set_model(family)
    project.set_rows(SIMILAR_ROWS)
    run = project.train(LARGE_STEP, f"device={device}", f"kernels={kernels}")
    loss, norm = assert_gradient_of_autograd(project, run)
    assert run.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert run.metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_logits_of_a_real_checkpoint_match_transformers(name):
    text = "The mill by the river ground 12 sacks of wheat on Monday and 30 on Tuesday. " * 8
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert truth.relative_error(our_logits(name, ids=ids), their_logits(model, ids)) < 1e-4


def test_an_older_config_gives_the_same_logits(project):
    project.set_model("llama3")
    path = project.path / "model/config.json"
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    path.write_text(json.dumps(config))
    ids = tiny.encode(tiny.ALPHABET)
    assert (
        truth.relative_error(our_logits(path.parent, ids=ids), their_logits(project.model, ids))
        < 1e-5
    )


def test_an_older_gemma_3_config_gives_the_same_logits(project):
    project.set_model(
        "gemma3", {"num_hidden_layers": 4, "sliding_window_pattern": 3, "rope_scaling": None}
    )
    path = project.path / "model/config.json"
    config = json.loads(path.read_text())
    ropes = config.pop("rope_parameters")
    for key in ("layer_types", "_sliding_window_pattern", "use_bidirectional_attention"):
        del config[key]
    older = {
        "sliding_window_pattern": 3,
        "rope_theta": ropes["full_attention"]["rope_theta"],
        "rope_local_base_freq": ropes["sliding_attention"]["rope_theta"],
        "rope_scaling": None,
        "cache_implementation": "hybrid",
    }
    path.write_text(json.dumps(config | older))
    ids = tiny.encode(tiny.ALPHABET)
    assert (
        truth.relative_error(our_logits(path.parent, ids=ids), their_logits(project.model, ids))
        < 1e-5
    )


def test_gemma_3s_embedding_scale_is_rounded_to_bfloat16_as_in_transformers(project):
    # Rounding changes the scale, the square root of 76, by 0.35%. With so large an epsilon the
    # norms are linear, so the logits are proportional to the scale.
    project.set_model("gemma3", {"hidden_size": 76, "rms_norm_eps": 1e4})
    folder, ids = project.path / "model", tiny.encode(tiny.ALPHABET)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    ours, theirs = our_logits(folder, ids=ids, bfloat16=True), their_logits(model, ids).float()
    assert (ours.norm() / theirs.norm()).item() == pytest.approx(1, abs=1e-3)
