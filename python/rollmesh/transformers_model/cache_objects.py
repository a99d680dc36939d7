"""Selects and joins the rows of a model's own cache object, whatever its class is."""

import copy
import enum
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

from rollmesh.transformers_model.description import CacheEntry

Entries = Mapping[str, CacheEntry]

_OPAQUE = (
    torch.Tensor,
    torch.nn.Module,
    transformers.PreTrainedConfig,
    type,
    enum.Enum,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
)


def _combine(caches: Sequence[Any], merge: Callable[[str, list[Any]], Any], path: str = "") -> Any:
    """Returns an object like the first of `caches`. `merge` gets the path of each value inside it
    and the caches' values at that path, and returns the result's value."""
    first = caches[0]
    if isinstance(first, dict):
        result = copy.copy(first)
        for key in first:
            result[key] = _combine([each[key] for each in caches], merge, f"{path}.{key}")
        return result
    if isinstance(first, list | tuple):
        items = [
            _combine(values, merge, f"{path}.{index}")
            for index, values in enumerate(zip(*caches, strict=True))
        ]
        return getattr(type(first), "_make", type(first))(items)
    if hasattr(first, "__dict__") and not isinstance(first, _OPAQUE):
        result = copy.copy(first)
        vars(result).update(_combine([vars(each) for each in caches], merge, path))
        return result
    return merge(path, list(caches))


def list_values(cache: Any) -> dict[str, Any]:
    """Returns the tensors and other plain values inside a cache object, by their paths."""
    found: dict[str, Any] = {}
    _combine([cache], lambda path, values: found.setdefault(path, values[0]))
    return found


def select_rows(cache: Any, entries: Entries, rows: torch.Tensor, length: int) -> Any:
    """Returns a copy with these rows. It drops the padding before their last `length` tokens."""

    def select(path: str, values: list[Any]) -> Any:
        value, entry = values[0], entries.get(path)
        if entry is None or entry.batch_dim is None or value is None:
            return _copy_value(value, entry, length)
        if entry.length_dim is not None and (excess := value.shape[entry.length_dim] - length) > 0:
            value = value.narrow(entry.length_dim, excess, length)
        return value.index_select(entry.batch_dim, rows)

    return _combine([cache], select)


def join_rows(caches: Sequence[Any], entries: Entries, length: int) -> Any:
    """Returns a cache with the rows of all `caches`, padded at their starts to `length` tokens."""

    def join(path: str, values: list[Any]) -> Any:
        entry = entries.get(path)
        if entry is None or entry.batch_dim is None or values[0] is None:
            return _copy_value(values[0], entry, length)
        if (dim := entry.length_dim) is not None:
            # A layer with a sliding window keeps fewer than `length` tokens.
            size = max(each.shape[dim] for each in values)
            later_dims = [0, 0] * (values[0].ndim - 1 - dim)
            values = [
                torch.nn.functional.pad(each, [*later_dims, size - each.shape[dim], 0])
                for each in values
            ]
        return torch.cat(values, entry.batch_dim)

    return _combine(caches, join)


def _copy_value(value: Any, entry: CacheEntry | None, length: int) -> Any:
    is_counter = entry is not None and entry.is_counter
    if isinstance(value, torch.Tensor):
        return torch.full_like(value, length) if is_counter else value.clone()
    return length if is_counter else value
