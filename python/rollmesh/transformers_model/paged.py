"""Runs a module on packed sequences, with the engine's paged attention in place of its own."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from rollmesh._engine import core
from rollmesh.transformers_model.batch import Batch
from rollmesh.transformers_model.description import AttentionCall
from rollmesh.transformers_model.module import Body

# For each call of the attention function, its keys and values: [KV heads, slots, size].
KvCache = Sequence[Sequence[torch.Tensor]]

_NAME = "rollmesh"
# A model's layers pass these arguments on to the attention function, which they do not affect.
_HARMLESS = frozenset(
    ["position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"]
)


class _Mask(NamedTuple):
    """Stands in for the mask. It is no tensor, so a model that edits its mask fails its probe."""

    is_visible: Callable[..., torch.Tensor]
    window: int


class UnsupportedAttentionError(Exception):
    """The model asks for attention that the engine's kernels do not compute."""


@dataclasses.dataclass
class ForwardContext:
    """The state of one forward pass. Recomputation returns to it during the backward pass."""

    slots: torch.Tensor
    metadata: core.AttentionMetadata
    cache: KvCache  # if empty, each token's slot is its row
    grads: KvCache  # of `cache`, if several training passes share it
    calls: int = 0  # how often the attention function has been called so far


class PagedAttention:
    def __init__(
        self, body: Body, kernels: core.Kernels, calls: list[AttentionCall], dtype: torch.dtype
    ) -> None:
        self.current: ForwardContext | None = None
        self._body = body
        self._kernels = kernels
        self._calls = calls
        self._dtype = dtype

    def run(self, batch: Batch, cache: KvCache = (), grads: KvCache = ()) -> torch.Tensor:
        """Returns the head's input for each token. `current` then holds the pass's context."""
        segments = [core.Segment(each.first_row, each.size, each.keys) for each in batch.segments]
        self.current = ForwardContext(
            batch.slots, self._kernels.plan_attention(segments), cache, grads
        )
        return _run_packed(self._body, batch.ids, batch.positions)

    def attend(
        self,
        _: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: object = None,
        scaling: float | None = None,
        **__: Any,
    ) -> tuple[torch.Tensor, None]:
        """The attention function. Its tensors are [1, heads, tokens, size]."""
        assert self.current
        index, self.current.calls = self.current.calls, self.current.calls + 1
        call = self._calls[index]
        # The kernels have one size for keys and values. Zeros make up the difference.
        parts = [
            torch.nn.functional.pad(each[0].transpose(0, 1), (0, call.size - each.shape[-1]))
            for each in (query, key, value)
        ]
        projected = torch.cat([each.float() for each in parts], 1).flatten(1)
        if self.current.cache:
            keys, values = self.current.cache[index]
        else:
            shape = (call.kv_heads, len(projected), call.size)
            keys, values = (projected.new_empty(shape, dtype=self._dtype) for _ in range(2))
        # The kernels divide the scores by the root of the size, so the queries make up for that.
        scale = (query.shape[-1] ** -0.5 if scaling is None else scaling) * math.sqrt(call.size)
        operands = _Operands(
            self._kernels,
            core.HeadTransform(call.heads, call.kv_heads, call.size, query_scale=scale),
            core.AttentionOptions(call.window),
            self.current,
            self.current.grads[index] if self.current.grads else (),
        )
        # With `data`, autograd does not object when later passes write other slots of the cache.
        output = _Attention.apply(projected, keys.data, values.data, operands)
        return output[None, :, :, : value.shape[-1]].to(query.dtype).contiguous(), None


def install(body: Body, attend: Callable[..., Any]) -> contextlib.ExitStack:
    """Makes the module call `attend` as its attention function, until the result is closed."""
    transformers.AttentionInterface.register(_NAME, _call_installed)
    transformers.AttentionMaskInterface.register(_NAME, _make_mask)
    undo = contextlib.ExitStack()
    for config, earlier in [(each, each._attn_implementation) for each in body.list_configs()]:
        undo.callback(setattr, config, "_attn_implementation_internal", earlier)
        config._attn_implementation_internal = _NAME
    for module in body.module.modules():
        vars(module)["_rollmesh_attend"] = attend
    return undo


def list_attention_calls(body: Body, ids: torch.Tensor, max_positions: int) -> list[AttentionCall]:
    """Runs one sequence, and describes each call of the attention function.

    Raises UnsupportedAttentionError, or whatever the model raises, if a call needs more than the
    kernels compute.
    """
    calls = []

    def record(
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: object = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        for name in sorted(others.keys() - _HARMLESS):
            if isinstance(others[name], torch.Tensor) or others[name]:
                raise UnsupportedAttentionError(name)
        shapes = {(each.shape[0], each.shape[2]) for each in (query, key, value)}
        if shapes != {(1, len(ids))} or key.shape[1] != value.shape[1] or is_causal is False:
            raise UnsupportedAttentionError("other queries or keys than the tokens'")
        window = sliding_window or 0
        if attention_mask is not None:
            window = _read_window(attention_mask, max_positions)
        size = max(query.shape[3], value.shape[3])
        calls.append(
            AttentionCall(
                heads=query.shape[1], kv_heads=key.shape[1], size=size + size % 2, window=window
            )
        )
        return value.new_ones(1, len(ids), query.shape[1], value.shape[3]), None

    with install(body, record):
        _run_packed(body, ids, torch.arange(len(ids)))
    return calls


def _run_packed(body: Body, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    # Given a mask, transformers does not search the positions for packed sequences.
    ids = ids[None]
    return body.run(ids, position_ids=positions[None], attention_mask=torch.ones_like(ids))[0][0]


def _call_installed(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return vars(module)["_rollmesh_attend"](module, *arguments, **keywords)


def _make_mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size or 0)


def _read_window(mask: object, max_positions: int) -> int:
    """Returns the mask's sliding window, after checking it at the model's last positions."""
    if not isinstance(mask, _Mask):
        raise UnsupportedAttentionError("a mask of its own")
    end = min(max_positions, 2**20)
    queries, keys = torch.tensor([[0], [end // 2], [end - 2], [end - 1]]), torch.arange(end)
    expected = (keys <= queries) & (queries - keys < (mask.window or end))
    zero = torch.zeros((), dtype=torch.long)
    if not (mask.is_visible(zero, zero, queries, keys) == expected).all():
        raise UnsupportedAttentionError("a mask that is no sliding window")
    return mask.window


class _Operands(NamedTuple):
    kernels: core.Kernels
    transform: core.HeadTransform
    options: core.AttentionOptions
    context: ForwardContext
    shared_grads: Sequence[torch.Tensor]


class _Attention(torch.autograd.Function):
    """Writes the tokens' keys and values to the cache, and attends to the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        operands: _Operands,
    ) -> torch.Tensor:
        kernels, transform, options, context, _ = operands
        cache = core.KeyValues(keys, values)
        queries = kernels.rope_and_cache(projected.detach(), transform, context.slots, cache)
        output = kernels.attention(queries, cache, context.metadata, options)
        ctx.operands = operands
        ctx.save_for_backward(queries.clone(), keys, values, output)
        return output

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernels, transform, options, context, shared_grads = ctx.operands
        queries, keys, values, output = (each.detach() for each in ctx.saved_tensors)
        grads = kernels.attention_backward(
            output_grads[0].contiguous(),
            output,
            queries,
            core.KeyValues(keys, values),
            context.metadata,
            options,
        )
        own = [grads.keys, grads.values]
        # The passes over a group's samples come first, and leave their gradients for the prompt's
        # slots here. The gradients of a pass's own slots are complete once it has added its own.
        for index, shared in enumerate(shared_grads):
            by_slot = shared.transpose(0, 1).add_(own[index])
            own[index] = by_slot.index_select(0, context.slots)
            by_slot.index_fill_(0, context.slots, 0)
        # The kernel reads the values of its second argument only if the heads have norms.
        width = (queries.shape[1] + 2 * keys.shape[0]) * keys.shape[2]
        projected = queries.new_empty((len(queries), width), dtype=torch.float32)
        own_grads = core.AttentionGrads(grads.queries, *own)
        return kernels.rope_and_cache_backward(own_grads, projected, transform), None, None, None
