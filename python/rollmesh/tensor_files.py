"""Named tensors in safetensors files, sharded as Hugging Face shards them."""

import json
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rollmesh.engine import core
from rollmesh.errors import InputError, first_line

# Saving copies at most this much at a time.
_SHARD_BYTES = 10**9


def open_tensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path.name} is damaged ({first_line(error)}). Fetch it again.") from None


def save_tensors(tensors: core.Source, dtype: torch.dtype, folder: Path, stem: str) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in tensors.shapes.items()}
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= size

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{stem}{part}.safetensors"
        shard = {name: tensors.read(name).to("cpu", dtype).contiguous() for name in names}
        try:
            safetensors.torch.save_file(shard, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it private
        weight_map.update(dict.fromkeys(names, path.name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
