"""Writes quantised checkpoints, and works out their values without Rollmesh."""

import json

import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def to_fp8(weight, rows, columns):
    """Returns the codes, the scales, and the values that they stand for."""
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
    values = torch.empty(weight.shape)
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            scales[i, j] = weight[block].abs().max() / 448
            codes[block] = (weight[block] / scales[i, j]).to(codes.dtype)
            values[block] = codes[block].float() * scales[i, j]
    return codes, scales, values


def edit_config(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def rewrite_as_fp8(folder, rows, columns):
    """Quantises the projections of a saved model, and returns the values of all its tensors.

    The scales go to a file of their own, as some do in DeepSeek's checkpoints.
    """
    values = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    weights, scales = dict(values), {}
    for name in values:
        if "_proj" in name and name.endswith(".weight"):
            weights[name], scales[f"{name}_scale_inv"], values[name] = to_fp8(
                values[name], rows, columns
            )
    shards = {"model-1.safetensors": weights, "model-2.safetensors": scales}
    for file, tensors in shards.items():
        safetensors.torch.save_file(tensors, folder / file)
    index = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    edit_config(
        folder, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}
    )
    return values


def rewrite_as_mxfp4(folder):
    """Gives a saved gpt-oss model random MXFP4 experts, and returns the values of all its tensors.

    transformers decodes them.
    """
    values = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    stored, generator = dict(values), torch.Generator().manual_seed(0)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    edit_config(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return values
