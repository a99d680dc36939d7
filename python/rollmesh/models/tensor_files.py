"""Reads and writes safetensors files, with Hugging Face's naming of shards."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line

# Saving holds one shard in memory at a time, so this bounds the extra memory that it needs.
_SHARD_BYTES = 10**9
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class DamagedFileError(InputError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} is damaged ({cause}). Fetch it again.")
        self.name = name


@contextlib.contextmanager
def open_tensors(paths: Iterable[Path]) -> Iterator[core.StateDict]:
    """Yields the tensors of several safetensors files as one state dict that reads lazily."""
    open_files: dict[str, Any] = {}
    sources: dict[str, Path] = {}

    def read(name: str) -> torch.Tensor:
        if (dtype := open_files[name].get_slice(name).get_dtype()) not in _FLOAT_TYPES:
            raise InputError(f"{name} is stored as {dtype}. Use unquantised weights.")
        tensor: torch.Tensor = open_files[name].get_tensor(name)
        return tensor

    with contextlib.ExitStack() as stack:
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, "pt"))
            except (OSError, safetensors.SafetensorError) as error:
                raise DamagedFileError(path.name, first_line(error)) from None
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                if name in open_files:
                    raise DamagedFileError(path.name, f"{sources[name].name} holds {name} too")
                open_files[name], sources[name] = file, path
        yield core.StateDict(
            {name: file.get_slice(name).get_shape() for name, file in open_files.items()}, read
        )


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts a tensor to `dtype` on the CPU.

    Conversion to bfloat16 uses the engine's stochastic rounding, which on average preserves updates
    that are smaller than bfloat16's precision.
    """
    if tensor.dtype == dtype:
        return tensor.cpu().contiguous()
    converted = torch.empty(tensor.shape, dtype=dtype)
    core.copy_weights(converted, tensor)
    return converted


def save_tensors(
    tensors: core.StateDict, dtype: torch.dtype, folder: Path, stem: str, *, in_shards: bool = True
) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in tensors.shapes.items()}
    shards: list[list[str]] = []
    free_bytes = 0
    for name, size in sizes.items():
        if size > free_bytes:
            shards.append([])
            free_bytes = _SHARD_BYTES if in_shards else sum(sizes.values())
        shards[-1].append(name)
        free_bytes -= size

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{stem}{part}.safetensors"
        shard = {name: _convert(tensors.read(name), dtype) for name in names}
        try:
            safetensors.torch.save_file(shard, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        # safetensors creates the file readable by its owner only.
        path.chmod(folder.stat().st_mode & 0o666)
        weight_map.update(dict.fromkeys(names, path.name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
