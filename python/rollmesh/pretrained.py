"""Reads a Hugging Face model from the hub or a folder, and writes one."""

import contextlib
import copy
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.model_files import ModelFiles
from rollmesh.tensor_files import open_tensors, save_tensors

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"


class Pretrained:
    """Making one checks the config, but fetches no weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files = ModelFiles(name)
        with self._files.naming():
            stored = self._files.read_json("config.json")
            if stored is None and Path(name).is_absolute() and not Path(name).exists():
                raise InputError("there is no such folder. Correct the path.")
            if stored is None:
                inner = Path(name, "model")
                remedy = f"Use {inner}." if inner.is_dir() else "Give a model's folder or hub name."
                if Path(name).is_file():
                    remedy = "It is a file. Give its folder."
                if Path(name, "adapter_config.json").is_file():
                    remedy = "It is an adapter. Use a merged model, such as a run's model/."
                raise InputError(f"there is no config.json. {remedy}")
            core.check_family(str(stored.get("model_type", "missing")))
            try:
                self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            except Exception as error:  # transformers' validators raise many kinds
                fault = " ".join(str(error).split())
                raise InputError(f"transformers refuses config.json: {fault}") from None
            self.model = core.describe(dict(_flatten(self.config.to_dict())))

    def end_ids(self) -> list[int]:
        with self._files.naming():
            settings = self._files.read_json(_GENERATION_CONFIG)
        ids = self.config.eos_token_id if settings is None else settings.get("eos_token_id")
        return [ids] if isinstance(ids, int) else list(ids or [])

    def load_tokenizer(self) -> Any:
        remedy = "Save the model's tokenizer beside it with `save_pretrained`."
        with self._files.naming():
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.name, trust_remote_code=False
                )
            except Exception as error:  # tokenizers raises the base class
                raise InputError(f"its tokenizer is missing or damaged. {remedy}") from error
            # Without files, transformers may make up a tokenizer that has only special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise InputError(f"it has no tokenizer. {remedy}")
        return tokenizer

    @contextlib.contextmanager
    def open_weights(self, *, scalar_head: bool = False) -> Iterator[core.Source]:
        """A scalar head that the files lack is zero."""
        with self._files.naming(), open_tensors(self._weight_files()) as weights:
            yield (
                core.add_scalar_head(self.model, weights)
                if scalar_head and not self.model.scalar_head
                else weights
            )

    def save(self, tensors: core.Source, dtype: str, folder: Path, *, scalar_head: bool) -> None:
        """Writes the weights, in float32 if float16 overflows, and our configs."""
        if dtype == "float16" and any(
            torch.linalg.vector_norm(tensors.read(name), torch.inf) > torch.finfo(torch.float16).max
            for name in tensors.shapes
        ):
            dtype = "float32"
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        if scalar_head:
            family = type(config).__name__.removesuffix("Config")
            config.architectures, config.num_labels = [f"{family}ForSequenceClassification"], 1
            if config.pad_token_id in self.end_ids():
                config.pad_token_id = None  # or transformers would score the token before the end
        config.save_pretrained(folder)
        save_tensors(tensors, getattr(torch, dtype), folder, "model")
        if not scalar_head and (generation_config := self._files.find(_GENERATION_CONFIG)):
            shutil.copyfile(generation_config, folder / _GENERATION_CONFIG)

    def _weight_files(self) -> Iterator[Path]:
        if single := self._files.find(_WEIGHTS):
            yield single
            return
        index = self._files.read_json(_INDEX)
        if index is None:
            raise InputError(
                f"there is no {_WEIGHTS} or {_INDEX}. Pickled weights are not read: load them "
                "with transformers and call `save_pretrained`."
            )
        for filename in sorted(set(index.get("weight_map", {}).values())):
            if not (path := self._files.find(filename)):
                raise InputError(f"{_INDEX} lists {filename}, which is missing. Copy it in.")
            yield path


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | str) or (
            isinstance(value, list) and all(isinstance(item, str) for item in value)
        ):
            yield f"{prefix}{key}", value
