"""Writes a model with random bfloat16 weights, a layer at a time, so that it may exceed memory."""

import itertools
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

import random_text

# Drawing billions of numbers would take minutes, so all matrices are cut from so many.
_POOL_VALUES = 2**24 + 1


def write_random_model(config: transformers.PretrainedConfig, folder: Path) -> None:
    has_tower = hasattr(config, "vision_config")
    auto_class = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto_class.from_config(config)
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(_POOL_VALUES)).bfloat16()

    def draw(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        values = pool.roll(int(torch.randint(_POOL_VALUES, ())))
        return values.repeat(-(-shape.numel() // _POOL_VALUES))[: shape.numel()].view(shape)

    config.save_pretrained(folder)
    random_text.save_tokenizer(folder, config.get_text_config().vocab_size)
    files = {}
    layers = itertools.groupby(model.named_parameters(), lambda each: each[0].split(".")[:3])
    for number, (_, weights) in enumerate(layers):
        tensors = {name: draw(weight.shape) for name, weight in weights}
        safetensors.torch.save_file(tensors, folder / f"model-{number:05}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
