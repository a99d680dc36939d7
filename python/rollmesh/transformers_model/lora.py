"""Applies LoRA adapters to a module, through hooks on its linear layers and its embedding."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from rollmesh._engine import core


@dataclasses.dataclass
class Adapter:
    scale: float
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]  # A and B, by the linear layer's name
    # The ids of the trainable tokens, in ascending order, and their rows of the embedding.
    tokens: tuple[torch.Tensor, torch.Tensor] | None
    dropouts: dict[str, core.Dropout]  # by the linear layer's name; empty without dropout


class LoraHooks:
    """Makes the module compute with an adapter, which may be changed between passes."""

    def __init__(self, module: torch.nn.Module, linears: Sequence[str], embedding: str) -> None:
        self._adapter: Adapter | None = None
        # The key of each token in the module's current call, if that call applies dropout.
        self.dropout_keys: torch.Tensor | None = None
        self._module, self._linears, self._embedding = module, linears, embedding
        self._is_installed = False

    def use(self, adapter: Adapter | None) -> None:
        """A module that never has an adapter is spared the hooks."""
        self._adapter = adapter
        if adapter is None or self._is_installed:
            return
        self._is_installed, find = True, self._module.get_submodule
        for name in self._linears:
            find(name).register_forward_hook(functools.partial(self._adapt, name))
        find(self._embedding).register_forward_hook(self._replace_rows)

    def _adapt(
        self, name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        if self._adapter is None or name not in self._adapter.factors:
            return output
        a, b = self._adapter.factors[name]
        x, scale, keys = inputs[0].to(a.dtype), self._adapter.scale, self.dropout_keys
        # A layer that gets only some tokens, such as an expert, does not say which those are.
        if keys is not None and x.shape[:-1].numel() == len(keys):
            dropout = self._adapter.dropouts[name]
            x, scale = dropout.apply(x.flatten(0, -2), keys).view_as(x), scale * dropout.gain
        low_rank = torch.nn.functional.linear(x, a) * scale
        return output + torch.nn.functional.linear(low_rank, b).to(output.dtype)

    def _replace_rows(
        self, embedding: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        if self._adapter is None or self._adapter.tokens is None:
            return output
        ids, rows = self._adapter.tokens
        found = torch.searchsorted(ids, inputs[0].contiguous()).clamp(max=len(ids) - 1)
        # The module itself looks the rows up, because it may scale or normalise them.
        table, padding = embedding._parameters["weight"], embedding.padding_idx
        embedding._parameters["weight"], embedding.padding_idx = rows, None
        try:
            replaced = embedding.forward(found, *inputs[1:])
        finally:
            embedding._parameters["weight"], embedding.padding_idx = table, padding
        return torch.where((ids[found] == inputs[0]).unsqueeze(-1), replaced, output)
