"""Named values, as the JSON text and the tensors that the engine carries between stages."""

import json
from collections.abc import Mapping
from typing import Any

import numpy
import torch

_BYTES = "bytes "


def to_text(value: object) -> str:
    """Raises for what the engine would not read back: NaN, and half of a surrogate pair."""
    return json.dumps(value, allow_nan=False, ensure_ascii=False).encode().decode()


def pack(values: Mapping[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    plain, tensors = {}, {}
    for name, value in values.items():
        if isinstance(value, bytes):
            tensors[_BYTES + name] = torch.tensor(numpy.frombuffer(value, numpy.uint8))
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
    return dict(plain) | {
        name.removeprefix(_BYTES): tensor.numpy().tobytes()
        if name.startswith(_BYTES)
        else tensor.to(device)
        for name, tensor in tensors.items()
    }
