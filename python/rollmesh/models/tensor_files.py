"""Reads and writes safetensors files, with Hugging Face's naming of shards."""

import contextlib
import json
import math
from collections.abc import Iterable
from pathlib import Path

import torch

from rollmesh._engine import core
from rollmesh.system import files

# Each shard has one writer, so smaller shards let more workers write at once.
_SHARD_BYTES = 10**9


def open_tensors(paths: Iterable[Path], *, keep_open: bool = False) -> core.StateDict:
    """Returns the tensors of several safetensors files as one state dict that reads lazily.

    With `keep_open`, it can still be read after the files have been deleted or replaced. Raises
    `core.DamagedFileError` for a file that is not well formed.
    """
    return core.open_tensor_files([str(path) for path in paths], keep_open)


def checksum_on_workers(pool: core.WorkerPool, paths: Iterable[Path]) -> None:
    """Has the workers compute the checksums of the safetensors files among `paths`, so that
    `files.checksum` need not read them. It still reads those that no worker can reach."""
    stamps: dict[Path, str] = {}
    for path in paths:
        with contextlib.suppress(OSError):  # `files.checksum` will report the error
            stamp = files.stamp(path)
            if path.suffix == ".safetensors" and not files.recall_checksum(path, stamp):
                stamps[path] = stamp
    for name, checksum in core.checksum_files(pool, [str(path) for path in stamps]).items():
        files.remember_checksum(Path(name), stamps[Path(name)], checksum)


def save_tensors(
    tensors: core.StateDict,
    dtype: torch.dtype,
    folder: Path,
    stem: str,
    writers: core.WorkerGroup | None,
    *,
    in_shards: bool = True,
) -> None:
    """Writes the tensors. `writers` are the workers that hold them, which write the files where
    they can reach `folder`.

    Conversion to bfloat16 uses the engine's stochastic rounding, which on average preserves updates
    that are smaller than bfloat16's precision. If a value is too large for float16, this raises
    OverflowError and leaves no file.
    """
    own_dtypes = tensors.saved_dtypes
    sizes = {
        name: math.prod(shape) * own_dtypes.get(name, dtype).itemsize
        for name, shape in tensors.shapes.items()
    }
    shards: list[list[str]] = []
    free_bytes = 0
    for name, size in sizes.items():
        if size > free_bytes:
            shards.append([])
            free_bytes = _SHARD_BYTES if in_shards else sum(sizes.values())
        shards[-1].append(name)
        free_bytes -= size

    by_path: dict[Path, list[str]] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        by_path[folder / f"{stem}{part}.safetensors"] = names
    saved = core.save_tensors(
        tensors, {str(path): names for path, names in by_path.items()}, dtype, writers
    )
    if saved.has_overflowed:
        for path in by_path:
            path.unlink()
        raise OverflowError(f"a value is too large for {dtype}")
    for name, checksum in saved.checksums.items():
        files.remember_checksum(Path(name), files.stamp(Path(name)), checksum)
    if len(shards) > 1:
        weight_map = {name: path.name for path, names in by_path.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
