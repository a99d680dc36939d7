"""LoRA's adapters, in the form that PEFT loads."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.model_files import ModelFiles
from rollmesh.pretrained import Pretrained
from rollmesh.recipe import Lora
from rollmesh.tensor_files import open_tensors, save_tensors

STEM = "adapter_model"
_CONFIG = "adapter_config.json"
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "bias",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "use_dora",
)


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
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    save_tensors(adapters, torch.float32, folder, STEM, in_shards=False)


class Adapter:
    """One that PEFT or a run has saved. Making it checks the config, but fetches no weights."""

    def __init__(self, name: str, base: core.Model) -> None:
        self._files = ModelFiles(name, "adapter", _CONFIG)
        with self._files.naming():
            config = self._files.read_json(_CONFIG)
            if config is None:
                raise InputError(
                    f"there is no {_CONFIG}. Give a run's adapter/ folder, or one of PEFT's."
                )
            rank, alpha = config.get("r"), config.get("lora_alpha")
            if (
                config.get("peft_type") != "LORA"
                or not isinstance(rank, int)
                or rank < 1
                or not isinstance(alpha, int | float)
            ):
                raise InputError(
                    "it is no LoRA with `r` and `lora_alpha`. Merge it into its model, and serve "
                    "that."
                )
            for key in _UNSUPPORTED:
                if config.get(key) not in (None, False, "none", {}, []):
                    raise InputError(
                        f"`{key}` is not supported. Merge the adapter into its model, and serve "
                        "that."
                    )
        self.model = core.with_lora(
            base, rank, alpha * (rank**0.5 if config.get("use_rslora") else 1)
        )

    @contextlib.contextmanager
    def open_weights(self) -> Iterator[core.Source]:
        """The adapters of the layers that it does not target are zero."""
        shapes = core.list_shapes(self.model)
        with self._files.naming():
            if not (path := self._files.find(f"{STEM}.safetensors")):
                raise InputError(f"there is no {STEM}.safetensors. Pickled weights are not read.")
            with open_tensors([path]) as stored:
                given = stored.shapes
                for name in given.keys() - shapes.keys():
                    raise InputError(
                        f"it has {name}, which is no adapter of this model's linear layers. Serve "
                        "it with its own base model, or merge it."
                    )
                yield core.Source(
                    shapes | given,
                    lambda name: stored.read(name) if name in given else torch.zeros(shapes[name]),
                )
