"""Converts named values to and from the JSON and tensors that travel between stages."""

import json
from collections.abc import Mapping
from typing import Any

import numpy
import torch

_BYTES_PREFIX = "bytes "


def to_text(value: object) -> str:
    """Serialises a value as JSON for the engine.

    Raises ValueError for NaN, infinity and lone surrogates, which the engine's parser rejects.
    """
    return json.dumps(value, allow_nan=False, ensure_ascii=False).encode().decode()


def pack(values: Mapping[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """Splits values into JSON text and tensors. Bytes travel as uint8 tensors."""
    plain, tensors = {}, {}
    for name, value in values.items():
        if isinstance(value, bytes):
            tensors[_BYTES_PREFIX + name] = torch.tensor(numpy.frombuffer(value, numpy.uint8))
        elif isinstance(value, torch.Tensor):
            tensors[name] = value
        else:
            plain[name] = value
    return to_text(plain), tensors


def unpack(
    plain: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Reverses `pack`, given its JSON already parsed, and moves the tensors to `device`."""
    return dict(plain) | {
        name.removeprefix(_BYTES_PREFIX): tensor.numpy().tobytes()
        if name.startswith(_BYTES_PREFIX)
        else tensor.to(device)
        for name, tensor in tensors.items()
    }
