"""Writes quantised checkpoints, and works out their values with plain loops."""

import json

import safetensors.torch
import torch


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
