"""Applies LoRA adapters to a module, through hooks on its linear layers and its embedding."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch


@dataclasses.dataclass
class Adapter:
    scale: float
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]  # A and B, by the linear layer's name
    # The ids of the trainable tokens, in ascending order, and their rows of the embedding.
    tokens: tuple[torch.Tensor, torch.Tensor] | None


class LoraHooks:
    """Makes the module compute with `adapter`, which may be changed between passes."""

    def __init__(self, module: torch.nn.Module, linears: Iterable[str], embedding: str) -> None:
        self.adapter: Adapter | None = None
        for name in linears:
            module.get_submodule(name).register_forward_hook(functools.partial(self._adapt, name))
        module.get_submodule(embedding).register_forward_hook(self._replace_rows)

    def _adapt(
        self, name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        if self.adapter is None:
            return output
        a, b = self.adapter.factors[name]
        low_rank = torch.nn.functional.linear(inputs[0].to(a.dtype), a) * self.adapter.scale
        return output + torch.nn.functional.linear(low_rank, b).to(output.dtype)

    def _replace_rows(
        self, embedding: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        if self.adapter is None or self.adapter.tokens is None:
            return output
        ids, rows = self.adapter.tokens
        found = torch.searchsorted(ids, inputs[0].contiguous()).clamp(max=len(ids) - 1)
        # The module itself looks the rows up, because it may scale or normalise them.
        table, padding = embedding._parameters["weight"], embedding.padding_idx
        embedding._parameters["weight"], embedding.padding_idx = rows, None
        try:
            replaced = embedding.forward(found, *inputs[1:])
        finally:
            embedding._parameters["weight"], embedding.padding_idx = table, padding
        return torch.where((ids[found] == inputs[0]).unsqueeze(-1), replaced, output)
