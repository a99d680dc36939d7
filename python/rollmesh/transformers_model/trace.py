"""Watches one forward pass, to find the modules that run and the activations that they keep."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rollmesh.errors import InputError
from rollmesh.transformers_model.description import LayerInfo
from rollmesh.transformers_model.module import Body

# These only choose keys or experts, so a model may run them without gradients.
_SELECTOR = re.compile(r"indexer|router")


@dataclasses.dataclass
class Trace:
    called: set[torch.nn.Module] = dataclasses.field(default_factory=set)
    # The names of the linear layers whose calls a hook can adapt.
    linears: set[str] = dataclasses.field(default_factory=set)
    layers: dict[str, LayerInfo] = dataclasses.field(default_factory=dict)  # in order of first call


def trace_forward(body: Body, ids: torch.Tensor) -> Trace:
    """Runs one sequence as training would. Raises an error if that changes a weight, or if a
    module's weights would get no gradient."""
    trace = Trace()
    versions = {each: each._version for each in body.module.parameters()}
    weights = {each.untyped_storage().data_ptr() for each in versions}
    saved: dict[int, torch.UntypedStorage] = {}  # since the previous layer ended
    without_gradients: list[str] = []
    with_gradients: set[str] = set()

    def save(tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage

    def note_call(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        trace.called.add(module)
        if _loses_gradients(module) and not _SELECTOR.search(name):
            without_gradients.append(name)
        else:
            with_gradients.add(name)
        if is_plain_linear(module, inputs, output) and output.requires_grad:
            trace.linears.add(name)
        if name in layers:
            layer = trace.layers.setdefault(name, LayerInfo(module=name))
            widths = [each.nbytes() // (4 * len(ids)) for each in saved.values()]
            layer.saved_width += sum(widths)
            layer.temporary_width = max([layer.temporary_width, *widths])
            saved.clear()

    layers = set(_list_layers(body.module))
    with contextlib.ExitStack() as stack:
        for name, module in body.module.named_modules():
            stack.enter_context(module.register_forward_hook(functools.partial(note_call, name)))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, _never_unpack):
            body.run(ids[None])
    # A model that repeats its layers, such as HRM, may differentiate only the last repetitions.
    for name in without_gradients:
        if name not in with_gradients:
            raise InputError(
                f"in evaluation mode its code runs {name} with gradients off, so that module would "
                "not be trained. Remove `no_grad` from that code, or use another model."
            )
    if any(each._version != version for each, version in versions.items()):
        raise ValueError("its forward pass changes its weights")
    # Experts that are modules of their own run only if a token chooses them.
    kinds = {_without_expert(name) for name in trace.linears}
    trace.linears |= {
        name for name, _ in body.module.named_modules() if _without_expert(name) in kinds
    }
    return trace


def _loses_gradients(module: torch.nn.Module) -> bool:
    """Whether the module has weights to train, and nothing records the call that is running."""
    # An `autograd.Function`, such as Reformer's stack of layers, has a backward pass of its own.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    has_weights = any(each.requires_grad for each in module.parameters(recurse=False))
    return has_weights and not torch.is_grad_enabled() and not is_in_function


def _without_expert(name: str) -> str:
    return re.sub(r"(experts\.\D*)\d+", r"\1", name)


def _never_unpack(_: None) -> torch.Tensor:
    raise RuntimeError("the traced pass has no backward pass")


def _list_layers(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    """Yields the names of the entries of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name
        else:
            yield from _list_layers(child, f"{prefix}{name}.")


def is_plain_linear(module: torch.nn.Module, inputs: Any, output: Any) -> bool:
    """Whether the call returned x * weight^T + bias, so that an adapter can later be merged."""
    if not isinstance(module, torch.nn.Linear | Conv1D) or len(inputs) != 1:
        return False
    if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward):
        return True
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if not isinstance(output, torch.Tensor) or inputs[0].shape[-1] != weight.shape[1]:
        return False
    with torch.no_grad():
        plain = torch.nn.functional.linear(inputs[0], weight, module.bias)
    return plain.shape == output.shape and torch.allclose(plain, output, rtol=1e-4, atol=1e-5)
