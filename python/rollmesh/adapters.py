"""LoRA's adapters, in the form that PEFT loads."""

import json
from pathlib import Path

import torch

from rollmesh.engine import core
from rollmesh.pretrained import Pretrained
from rollmesh.recipe import Lora
from rollmesh.tensor_files import save_tensors

STEM = "adapter_model"


def save_adapters(
    adapters: core.Source, lora: Lora, base: Pretrained, folder: Path, *, scalar_head: bool
) -> None:
    modules = {name.split(".")[-3] for name in adapters.shapes if ".lora_A." in name}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(modules),
        "modules_to_save": ["score"] if scalar_head else None,
        "fan_in_fan_out": base.config.model_type == "gpt2",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_tensors(adapters, torch.float32, folder, STEM, in_shards=False)
