"""Chooses each token's experts, sorts the choices by expert, and adds up the experts' outputs."""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.reductions import fixed_sum


@triton.jit
def _without_nan(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == keys, keys, -float("inf"))


@triton.jit
def _find_best(keys: tl.tensor, allowed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns the first allowed index that has the largest allowed key."""
    best = tl.max(tl.where(allowed, keys, -float("inf")))
    return tl.min(tl.where(allowed & (keys == best), index, index.shape[0]))


@triton.jit
def _keep_best_groups(
    keys: tl.tensor, index: tl.tensor, size: tl.tensor, groups: tl.tensor, top_groups: tl.tensor
) -> tl.tensor:
    """Sets the keys outside the best groups of `size` experts to -infinity."""
    group = index // size
    sums = keys  # each expert gets the sum of its group's two best keys
    for each in range(groups):
        own = group == each
        second = own & (index != _find_best(keys, own, index))
        best = tl.max(tl.where(own, keys, -float("inf")))
        sums = tl.where(own, best + tl.max(tl.where(second, keys, -float("inf"))), sums)
    sums = _without_nan(sums)
    dropped = group < groups
    for _ in range(top_groups):
        dropped &= group != _find_best(sums, dropped, index) // size
    return tl.where(dropped, -float("inf"), keys)


@triton.jit
def route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    top_groups: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    is_sigmoid: tl.constexpr,
    renormalizes: tl.constexpr,
    block_experts: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Routes one token in each program."""
    wait_for_inputs(overlaps)
    token = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, block_experts)
    inside = index < experts
    keys = tl.load(logits + token * experts + index, inside, -float("inf"))
    if is_sigmoid:
        scores = tl.sigmoid(keys)
        keys = scores
        if selection_bias is not None:
            keys += tl.load(selection_bias + index, inside, 0.0)
        keys = _without_nan(keys)
        if top_groups < groups:
            keys = _keep_best_groups(keys, index, experts // groups, groups, top_groups)
    else:
        keys = _without_nan(keys)
        scores = tl.exp(tl.load(logits + token * experts + index, inside, 0.0) - tl.max(keys))

    slots = tl.full((block_experts,), -1, tl.int32)  # each expert's slot, if it is chosen
    for slot in range(top_k):
        slots = tl.where(index == _find_best(keys, inside & (slots < 0), index), slot, slots)
    chosen = slots >= 0
    if renormalizes:
        scores /= fixed_sum(tl.where(chosen, scores, 0.0)[None, :]) + epsilon
    elif not is_sigmoid:
        scores /= fixed_sum(tl.where(inside, scores, 0.0)[None, :])
    scores *= scale
    if expert_scales is not None:
        scores *= tl.load(expert_scales + index, inside, 0.0)
    tl.store(choices + token * top_k + slots, index, chosen)
    tl.store(weights + token * top_k + slots, scores, chosen)


@triton.jit
def _load_groups(choices: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns each choice's program. The last program has the skipped ones."""
    experts = tl.load(choices + index, index < count, tl.num_programs(0))
    return tl.where(experts < 0, tl.num_programs(0) - 1, experts)


@triton.jit
def group_by_expert(
    choices: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Each program counts the choices of lower experts, and lists its own expert's after those."""
    wait_for_inputs(overlaps)
    expert = tl.program_id(0)
    lower = tl.zeros((block,), tl.int32)
    for first in range(0, count, block):
        lower += (_load_groups(choices, first + tl.arange(0, block), count) < expert).to(tl.int32)
    end = tl.sum(lower)
    tl.store(starts + expert, end)
    for first in range(0, count, block):
        index = first + tl.arange(0, block)
        own = (_load_groups(choices, index, count) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, index, own > 0)
        end += tl.sum(own)


@triton.jit
def combine(
    rows: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    total = tl.zeros((block,), tl.float32)
    for slot in range(slots):
        choice = token * slots + slot
        total += tl.load(weights + choice) * tl.load(rows + choice * width + column, inside, 0.0)
    if residual is not None:
        total += tl.load(residual + token * width + column, inside, 0.0)
    tl.store(y + token * width + column, total, inside)
