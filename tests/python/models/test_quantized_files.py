"""Checkpoints in FP8 and MXFP4 are dequantised as they load, and are saved unquantised."""

import json

import pytest
import safetensors.torch
import torch

import quantized
import rollmesh
import truth
from hosted import our_logits
from projects import read_tensors


def check_saved_values(project, workers, values, lora):
    """Loads the model in a layout whose shards cut the blocks, and saves it unchanged."""
    run = project.train("optimizer.lr=0", "placement.train={tp: 3, dp: 2}", *lora, on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    torch.testing.assert_close(read_tensors(run.path / "model"), values, rtol=0, atol=0)
    config = json.loads((run.path / "model/config.json").read_text())
    assert not {"quantization_config", "auto_map"} & config.keys()
    saved = run.model()
    truth.Maths().prepare(run.samples, lambda _: saved)


def add_prediction_layer(folder):
    """Adds tensors like those of DeepSeek's third layer, in several dtypes and odd sizes."""
    added = {
        "model.layers.2.eh_proj.weight": torch.randn(40, 80),
        "model.layers.2.enorm.weight": torch.randn(7).bfloat16(),
        "model.layers.2.mlp.gate.e_score_correction_bias": torch.randn(9),
        "model.layers.2.counts": torch.arange(3) + 2**40,
    }
    safetensors.torch.save_file(read_tensors(folder) | added, folder / "model.safetensors")
    return added


@pytest.mark.parametrize("lora", [(), ("lora.rank=2",)], ids=["full", "lora"])
def test_deepseeks_fp8_files_keep_their_values_and_their_prediction_layer(project, workers, lora):
    project.set_model("deepseek_v3")
    project.edit_json("config.json", auto_map={"AutoModel": "modeling_deepseek.DeepseekV3Model"})
    add_prediction_layer(project.path / "model")
    # Neither the matrices nor the ranks' parts of them are whole numbers of blocks.
    values = quantized.rewrite_as_fp8(project.path / "model", 16, 7)
    check_saved_values(project, workers, values, lora)


@pytest.mark.parametrize("lora", [(), ("lora.rank=2",)], ids=["full", "lora"])
def test_the_mxfp4_files_of_gpt_oss_keep_their_values(project, workers, lora):
    project.set_model("gpt_oss", {"hidden_size": 64, "intermediate_size": 128})
    check_saved_values(project, workers, quantized.rewrite_as_mxfp4(project.path / "model"), lora)


def test_saving_in_bfloat16_keeps_the_router_and_the_prediction_layer(project):
    project.set_model("glm4_moe")
    kept = add_prediction_layer(project.path / "model")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    kept[bias] = project.model.get_buffer(bias)
    router = "model.layers.1.mlp.gate.weight"
    run = project.train("save_dtype=bfloat16")
    checkpoint = read_tensors(run.path / "checkpoints/step-00000001")
    assert not any(name.startswith("model.layers.2.") for name in checkpoint)
    kept[router] = checkpoint[router]
    saved = read_tensors(run.path / "model")
    torch.testing.assert_close({name: saved[name] for name in kept}, kept, rtol=0, atol=0)
    assert saved["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantization_config.quant_method is awq"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme is static"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size is None"),
        ({"quant_method": "fp8", "weight_block_size": [0, 8]}, "weight_block_size is 0"),
        ({"quant_method": "fp8", "from_a_newer_release": 1}, "from_a_newer_release"),
        ({"quant_method": "fp8", "weight_block_size": [8, 4]}, "_scale_inv has the wrong shape"),
        (None, "weight_scale_inv"),
    ],
)
def test_a_quantization_config_that_is_unknown_or_wrong_is_refused(project, quantization, named):
    quantized.rewrite_as_fp8(project.path / "model", 8, 8)
    quantized.edit_config(project.path / "model", quantization)
    with pytest.raises(rollmesh.InputError, match=named):
        our_logits(project.path / "model")


def test_fp8_weights_without_their_scales_are_refused(project):
    folder = project.path / "model"
    quantized.rewrite_as_fp8(folder, 8, 8)
    (folder / "model-1.safetensors").rename(folder / "model.safetensors")
    with pytest.raises(rollmesh.InputError, match=r"lack .*weight_scale_inv"):
        our_logits(folder)
