"""A diffusers model's components."""

from typing import Any

import diffusers
import torch
import transformers

from rollmesh.errors import InputError, first_line
from rollmesh.models.model_files import ModelFiles


class DiffusersRepository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._files = ModelFiles(name, first="model_index.json")
        self.index = self.read_config("model_index.json")

    def read_config(self, filename: str) -> dict[str, Any]:
        with self._files.prefixing_errors():
            if (config := self._files.read_json(filename)) is None:
                raise InputError(
                    f"there is no {filename}. Save the whole pipeline with `save_pretrained`."
                )
        return config

    def refuse(self, feature: str) -> InputError:
        return InputError(
            f"model {self.name}: {feature} is not supported. Write a pipeline of your own stages "
            "for it."
        )

    def load(
        self, parts: set[str], device: torch.device, dtype: torch.dtype | dict[str, torch.dtype]
    ) -> Any:
        """The pipeline, with those components alone. The others are not even fetched."""
        library: Any = diffusers
        for each in (library.utils.logging, transformers.logging):
            each.disable_progress_bar()
            each.set_verbosity_error()
        others = {
            key: None
            for key, value in self.index.items()
            if isinstance(value, list) and key not in parts
        }
        try:
            pipeline = getattr(library, self.index["_class_name"]).from_pretrained(
                self.name, torch_dtype=dtype, use_safetensors=True, **others
            )
        except Exception as error:  # diffusers raises many kinds
            raise InputError(
                f"model {self.name}: {', '.join(sorted(parts))} did not load "
                f"({first_line(error)}). "
                "Each worker needs their safetensors weights, from the hub or under that path."
            ) from None
        return pipeline.to(device)
