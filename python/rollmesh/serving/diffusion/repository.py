"""Reads the configs of a diffusers model, and loads chosen components of it."""

from typing import Any

import diffusers
import torch
import transformers

from rollmesh.errors import InputError, first_line
from rollmesh.models.model_files import ModelFiles
from rollmesh.transformers_model.configs import forget_kernels


class DiffusersRepository:
    """A diffusers model in a folder or on the hub. `index` is its `model_index.json`."""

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

    def unsupported(self, feature: str) -> InputError:
        return InputError(
            f"model {self.name}: {feature} is not supported. Write a pipeline of your own stages "
            "for it."
        )

    def load(
        self,
        components: set[str],
        device: torch.device,
        dtype: torch.dtype | dict[str, torch.dtype],
    ) -> Any:
        """Returns the diffusers pipeline with only these components. The rest are not fetched."""
        for component in sorted(components & self.index.keys()):
            self._refuse_hub_kernels(f"{component}/config.json")
        library: Any = diffusers
        for each in (library.utils.logging, transformers.logging):
            each.disable_progress_bar()
            each.set_verbosity_error()
        others = {
            key: None
            for key, value in self.index.items()
            if isinstance(value, list) and key not in components
        }
        try:
            pipeline = getattr(library, self.index["_class_name"]).from_pretrained(
                self.name, torch_dtype=dtype, use_safetensors=True, **others
            )
        except Exception as error:  # diffusers raises many kinds
            raise InputError(
                f"model {self.name}: {', '.join(sorted(components))} did not load "
                f"({first_line(error)}). "
                "Each worker needs their safetensors weights, from the hub or under that path."
            ) from None
        return pipeline.to(device)

    def _refuse_hub_kernels(self, filename: str) -> None:
        """diffusers hands a component's config to transformers as it is, which would download and
        run the kernels that it names."""
        with self._files.prefixing_errors():
            for kernel in forget_kernels(self._files.read_json(filename)):
                if kernel not in (None, "eager", "sdpa"):
                    raise InputError(
                        f"{filename} names the kernel {kernel}, whose code may come from the hub. "
                        "Remove that key from a copy of the model."
                    )
