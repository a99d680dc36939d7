"""Converts the LoRA factors of routed experts between the engine's layout and PEFT's.

The engine names the factors after their stacked weight, such as `experts.gate_up_proj`. Its A is
[experts, rank, inputs] and its B is [experts, outputs, rank]. PEFT names them after the wrappers
that it nests around the `experts` module. Its A is [experts * rank, inputs] and its B is [outputs,
rank * experts].
"""

from collections.abc import Mapping

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError

Shapes = Mapping[str, list[int]]
TARGET_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]


def is_stacked(name: str, shape: list[int]) -> bool:
    """Whether a tensor of an adapter is a factor of routed experts."""
    return ".lora_" in name and len(shape) == 3


def to_peft(adapter: core.StateDict) -> core.StateDict:
    shapes = adapter.shapes
    names = find_engine_names(shapes)
    if not names:
        return adapter

    def read(name: str) -> torch.Tensor:
        if name not in names:
            return adapter.read(name)
        factor = adapter.read(names[name])
        return factor.flatten(0, 1) if ".lora_A." in name else factor.permute(1, 2, 0).flatten(1)

    plain = {name: shape for name, shape in shapes.items() if not is_stacked(name, shape)}
    stacked = {name: _peft_shape(name, shapes[own]) for name, own in names.items()}
    return core.StateDict(plain | stacked, read)


def from_peft(stored: core.StateDict, expected: Shapes) -> core.StateDict:
    """`expected` has the engine's names and shapes of the tensors that the adapter should have."""
    shapes, peft_names = stored.shapes, {}
    for name, own in find_engine_names(expected).items():
        if name not in shapes:
            continue
        found, wanted = shapes.pop(name), _peft_shape(name, expected[own])
        if found != wanted:
            raise InputError(
                f"{name} has shape {found}, but the model and the rank imply {wanted}. Use the "
                "adapter with its own base model."
            )
        shapes[own], peft_names[own] = expected[own], name
    if not peft_names:
        return stored

    def read(name: str) -> torch.Tensor:
        if name not in peft_names:
            return stored.read(name)
        factor, experts = stored.read(peft_names[name]), shapes[name][0]
        if ".lora_A." in name:
            return torch.unflatten(factor, 0, (experts, -1))
        return torch.unflatten(factor, 1, (-1, experts)).permute(2, 0, 1).contiguous()

    return core.StateDict(shapes, read)


def find_engine_names(shapes: Shapes) -> dict[str, str]:
    """Maps PEFT's name of each stacked factor to the engine's.

    If both weights of a layer's experts are adapted, PEFT wraps gate_up_proj first. That wrapper is
    then the `base_layer` of the other.
    """
    names = {}
    for name in (name for name, shape in shapes.items() if is_stacked(name, shape)):
        module, weight, factor, _ = name.rsplit(".", 3)
        is_inner = weight == "gate_up_proj" and f"{module}.down_proj.{factor}.weight" in shapes
        names[f"{module}{'.base_layer' if is_inner else ''}.{factor}.weight"] = name
    return names


def _peft_shape(name: str, shape: list[int]) -> list[int]:
    experts, rows, columns = shape
    return [experts * rows, columns] if ".lora_A." in name else [rows, columns * experts]
