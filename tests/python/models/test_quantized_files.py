"""Checkpoints in FP8 and MXFP4 are dequantised as they load, and are saved unquantised."""

import json

import pytest
import safetensors.torch
import torch

import quantized
import rollmesh
from hosted import our_logits


def read_tensors(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


@pytest.mark.parametrize("lora", [(), ("lora.rank=2",)])
def test_fp8_blocks_that_the_shards_cut_keep_their_values(project, workers, lora):
    project.set_model("qwen3")
    # Neither the matrices nor the ranks' parts of them are whole numbers of blocks.
    values = quantized.rewrite_as_fp8(project.path / "model", 16, 7)
    run = project.train("optimizer.lr=0", "placement.train={tp: 3, dp: 2}", *lora, on=workers)
    torch.testing.assert_close(read_tensors(run.path / "model"), values, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((run.path / "model/config.json").read_text())
    assert run.model().model.layers[0].mlp.up_proj.weight.dtype == torch.float32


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
