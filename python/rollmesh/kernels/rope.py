"""What lies between the QKV projection and attention: head norms, RoPE and the KV cache write.

A token's row of the projection holds its query heads, its key heads and then its value heads. With
`has_gates`, each query head is followed by a gate, which these kernels skip. A program takes a
block of heads, as two tiles that hold the two members of each of RoPE's pairs.
"""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.reductions import fixed_sum


@triton.jit
def _find_halves(
    size: tl.constexpr, pairs: tl.constexpr, interleaved: tl.constexpr, block_half: tl.constexpr
) -> tl.tuple:
    """Returns the place in a head of each column of the two tiles, and whether the column exists.

    The values that RoPE does not rotate fill the columns after the pairs.
    """
    column = tl.arange(0, block_half)[None, :]
    half: tl.constexpr = (size + 1) // 2
    low, high = column, half + column
    if interleaved or (pairs > 0 and pairs < half):
        low = tl.where(column < pairs, 2 * column if interleaved else column, pairs + column)
        high = tl.where(column < pairs, 2 * column + 1 if interleaved else pairs + column, high)
    return low, high, column < half, column < size - half


@triton.jit
def _load_halves(
    heads: tl.tensor, chosen: tl.tensor, halves: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the two halves of each `chosen` head, given a column of addresses."""
    low = tl.load(heads + halves[0], chosen & halves[2], 0.0)
    high = tl.load(heads + halves[1], chosen & halves[3], 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_halves(
    heads: tl.tensor, chosen: tl.tensor, low: tl.tensor, high: tl.tensor, halves: tl.tuple
) -> None:
    tl.store(heads + halves[0], low, chosen & halves[2])
    tl.store(heads + halves[1], high, chosen & halves[3])


@triton.jit
def _find_projected(
    token: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    has_gates: tl.constexpr,
) -> tl.tensor:
    """Returns a head's place in the projection, counted in heads."""
    place = token * (heads + 2 * kv_heads) + head
    if has_gates:
        place += token * heads + tl.minimum(head, heads)
    return place


@triton.jit
def _rotate(
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    chosen: tl.tensor,
    sign: tl.constexpr,
    pairs: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, low.shape[1])[None, :]
    cosine = tl.load(cos + column, column < pairs, 1.0)
    sine = tl.load(sin + column, column < pairs, 0.0) * sign
    return (
        tl.where(chosen, low * cosine - high * sine, low),
        tl.where(chosen, high * cosine + low * sine, high),
    )


@triton.jit
def _load_norm_weights(
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    is_query: tl.tensor,
    is_rotated: tl.tensor,
    weight_offset: tl.tensor,
    halves: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """A norm of the values has no weight, so their gain is 1."""
    query_low, query_high = _load_halves(query_weight, True, halves)
    key_low, key_high = _load_halves(key_weight, True, halves)
    return (
        tl.where(is_rotated, tl.where(is_query, query_low, key_low) + weight_offset, 1.0),
        tl.where(is_rotated, tl.where(is_query, query_high, key_high) + weight_offset, 1.0),
    )


@triton.jit
def rope_and_cache(
    projected: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_slots: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    query_scale: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    has_gates: tl.constexpr,
    norms_values: tl.constexpr,
    block_half: tl.constexpr,
    block_heads: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """A token with a negative slot pads a CUDA graph's batch, and is not written to the cache."""
    wait_for_inputs(overlaps)
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * block_heads + tl.arange(0, block_heads))[:, None]
    is_query, is_rotated = head < heads, head < heads + kv_heads
    exists = head < heads + 2 * kv_heads
    halves = _find_halves(size, pairs, interleaved, block_half)
    own = _find_projected(token, head, heads, kv_heads, has_gates) * size
    low, high = _load_halves(projected + own, exists, halves)
    if query_weight is not None:
        is_normed = exists if norms_values else is_rotated
        scale = tl.rsqrt(fixed_sum(low * low + high * high) / size + epsilon)[:, None]
        low_weight, high_weight = _load_norm_weights(
            query_weight, key_weight, is_query, is_rotated, weight_offset, halves
        )
        low = tl.where(is_normed, low * scale * low_weight, low)
        high = tl.where(is_normed, high * scale * high_weight, high)
    if cos is not None:
        angles = token * pairs
        low, high = _rotate(low, high, cos + angles, sin + angles, is_rotated, 1, pairs)

    query = queries + (token * heads + head) * size
    _store_halves(query, is_query, low * query_scale, high * query_scale, halves)
    slot = tl.load(slots + token)
    kv_head = head - heads - tl.where(is_rotated, 0, kv_heads)
    cell = (kv_head.to(tl.int64) * cache_slots + slot) * size
    _store_halves(keys + cell, is_rotated & ~is_query & (slot >= 0), low, high, halves)
    _store_halves(values + cell, exists & ~is_rotated & (slot >= 0), low, high, halves)


@triton.jit
def rope_and_cache_backward(
    query_grads: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    projected: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    grads: tl.tensor,
    weight_grads: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    query_scale: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    has_gates: tl.constexpr,
    norms_values: tl.constexpr,
    block_half: tl.constexpr,
    block_heads: tl.constexpr,
) -> None:
    """`weight_grads` is [programs, query and key heads, size], for the caller to sum."""
    head = (tl.program_id(1) * block_heads + tl.arange(0, block_heads))[:, None]
    is_query, is_rotated = head < heads, head < heads + kv_heads
    exists = head < heads + 2 * kv_heads
    halves = _find_halves(size, pairs, interleaved, block_half)
    low_sum = tl.zeros((block_heads, block_half), tl.float32)
    high_sum = tl.zeros((block_heads, block_half), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        cell = (token * kv_heads + head - heads - tl.where(is_rotated, 0, kv_heads)) * size
        low, high = _load_halves(query_grads + (token * heads + head) * size, is_query, halves)
        key_low, key_high = _load_halves(key_grads + cell, is_rotated & ~is_query, halves)
        value_low, value_high = _load_halves(value_grads + cell, exists & ~is_rotated, halves)
        # Each head has only one of the three gradients, and the other two were loaded as zeros.
        low = low * query_scale + key_low + value_low
        high = high * query_scale + key_high + value_high
        if cos is not None:
            angles = token * pairs
            low, high = _rotate(low, high, cos + angles, sin + angles, is_rotated, -1, pairs)

        own = _find_projected(token, head, heads, kv_heads, has_gates) * size
        if query_weight is not None:
            is_normed = exists if norms_values else is_rotated
            low_input, high_input = _load_halves(projected + own, is_normed, halves)
            # With `fixed_sum`, Triton would give each thread whole heads here, and spill them.
            squares = tl.sum(low_input * low_input + high_input * high_input, 1)
            scale = tl.rsqrt(squares / size + epsilon)[:, None]
            low_input, high_input = low_input * scale, high_input * scale
            low_sum += low * low_input
            high_sum += high * high_input
            low_grad, high_grad = _load_norm_weights(
                query_weight, key_weight, is_query, is_rotated, weight_offset, halves
            )
            low_grad, high_grad = low_grad * low, high_grad * high
            projection = tl.sum(low_grad * low_input + high_grad * high_input, 1)[:, None] / size
            low = tl.where(is_normed, (low_grad - low_input * projection) * scale, low)
            high = tl.where(is_normed, (high_grad - high_input * projection) * scale, high)
        _store_halves(grads + own, exists, low, high, halves)

    if weight_grads is not None:
        sums = weight_grads + (tl.program_id(0) * (heads + kv_heads) + head) * size
        _store_halves(sums, is_rotated, low_sum, high_sum, halves)
