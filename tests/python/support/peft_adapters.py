"""Adapters that PEFT writes and loads."""

import copy
import json

import peft
import torch

import tiny

IDS = torch.tensor([tiny.encode(tiny.ALPHABET)])


def save_adapter(project, model=None, *, is_trained=True, **settings):
    """Saves an adapter of the project's model in adapter/, and returns PEFT's model."""
    torch.manual_seed(0)
    base = copy.deepcopy(model or project.model)
    base.name_or_path = base.config.name_or_path = str(project.path / "model")
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | settings)
    adapted = peft.get_peft_model(base, config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad and is_trained:
            weight.data += 0.1 * torch.randn(weight.shape)
    adapted.save_pretrained(project.path / "adapter")
    return adapted


def load_adapter(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder, is_trainable=True).eval()


def read_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
