"""Gives a module random float32 weights that take almost no memory or arithmetic.

A model of any size can then be probed on the controller's CPU, before its weights are downloaded.
"""

import contextlib
import functools
import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollmesh.transformers_model.module import set_tensor

_MAX_REAL_VALUES = 2**16
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)


def add_random_weights(module: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Replaces the module's parameters, and returns the context in which it must then be run.

    Every value of a large matrix is a view of one number. Inside the context, a product with such a
    matrix is computed as if each of its outputs had one random weight that is not zero.
    """
    generator = torch.Generator().manual_seed(0)
    placeholder = torch.full((), 0.01)
    replaced: dict[torch.Tensor, torch.nn.Parameter] = {}
    has_placeholders = False
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if old not in replaced:
            if not old.is_floating_point():
                values = torch.zeros(old.shape, dtype=old.dtype)
            elif old.ndim > 1 and old.numel() > _MAX_REAL_VALUES:
                values, has_placeholders = placeholder.expand(old.shape), True
            elif old.ndim > 1:
                values = torch.randn(old.shape, generator=generator) / math.sqrt(old.shape[-1] or 1)
            else:  # gains, decays and temperatures must be positive, and biases may be
                values = torch.rand(old.shape, generator=generator) + 0.5
                values *= 0.1 if name.endswith("bias") else 1
            replaced[old] = torch.nn.Parameter(values, old.requires_grad)
        set_tensor(module, name, replaced[old])
    return _SparseProducts(placeholder) if has_placeholders else contextlib.nullcontext()


class _SparseProducts(TorchDispatchMode):
    def __init__(self, placeholder: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._address = placeholder.data_ptr()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and self._is_placeholder(args[1]):
            return _multiply(args[0], args[1].shape[-1])
        if func in _PRODUCTS and self._is_placeholder(args[0]):
            return _multiply(args[1].mT, args[0].shape[-2]).mT.contiguous()
        if func is torch.ops.aten.addmm.default and self._is_placeholder(args[2]):
            return _multiply(args[1], args[2].shape[-1]) + args[0]
        if func is torch.ops.aten.embedding.default and self._is_placeholder(args[0]):
            frequencies = _draw_matrix(1, args[0].shape[1])[1]
            return torch.sin((args[1].unsqueeze(-1) + 1) * frequencies)
        return func(*args, **(kwargs or {}))

    def _is_placeholder(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() == self._address


def _multiply(x: torch.Tensor, outputs: int) -> torch.Tensor:
    inputs, weights = _draw_matrix(x.shape[-1], outputs)
    return x.index_select(-1, inputs) * weights


@functools.lru_cache(maxsize=64)
def _draw_matrix(inputs: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the input that each output reads, and its weight."""
    generator = torch.Generator().manual_seed(inputs + outputs)
    return (
        torch.randint(inputs, (outputs,), generator=generator),
        torch.rand(outputs, generator=generator) * 2 - 1,
    )
