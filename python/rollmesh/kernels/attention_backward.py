"""The backward pass of attention. One program writes each gradient, so a run repeats exactly."""

import triton
import triton.language as tl

from rollmesh.kernels.attention import (
    NO_SCORE,
    add_sinks,
    find_window_start,
    gather_heads,
    is_visible,
    load_heads,
    load_slots,
    make_mask,
    store_heads,
    update_softmax,
)

LN_2 = tl.constexpr(0.6931471805599453)  # converts the scale of scores from base 2 back to base e


@triton.jit
def attention_query_grads(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    dy: tl.tensor,
    output: tl.tensor,
    query_grads: tl.tensor,
    statistics: tl.tensor,
    key_slots: tl.tensor,
    query_tiles: tl.tensor,
    visible_ends: tl.tensor,
    sinks: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    cache_slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Also writes each query's log-sum-exp and its dy . output, which the keys' gradients need.

    The softmax is computed online again, so the forward pass has no statistics to save.
    """
    tile = query_tiles + 4 * tl.program_id(0)
    first_token, tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_row = tl.program_id(1) * block_rows
    if first_row >= tokens * group:
        return
    row = first_row + tl.arange(0, block_rows)
    exists = row < tokens * group
    index = ((first_token + row // group) * kv_heads + tl.program_id(2)) * group + row % group
    query = load_heads(queries, index, exists, size, block_size)
    output_grad = load_heads(dy, index, exists, size, block_size)
    attended = load_heads(output, index, exists, size, block_size)
    baseline = tl.sum(output_grad.to(tl.float32) * attended.to(tl.float32), 1)
    positions = first_position + row // group
    head = tl.program_id(2).to(tl.int64) * cache_slots * size
    slots = key_slots + tl.load(tile + 3)

    peak = tl.full((block_rows,), NO_SCORE, tl.float32)
    total = tl.zeros((block_rows,), tl.float32)
    grad = tl.zeros((block_rows, block_size), tl.float32)
    least = first_position + first_row // group
    start = find_window_start(least, window, block_keys)
    stop = first_position + tl.minimum(tl.cdiv(first_row + block_rows, group), tokens)
    if visible_ends is not None:
        visible_end = tl.load(visible_ends + first_token)
        stop = tl.maximum(stop, visible_end)
    for first in range(start, stop, block_keys):
        slot = load_slots(slots, first, stop, block_keys)
        key = gather_heads(keys + head, slot, size, block_size)
        value = gather_heads(values + head, slot, size, block_size)
        if visible_ends is None:
            mask = make_mask((positions, least, stop - 1), first, window, block_keys)
        else:
            mask = make_mask((positions, least, stop - 1, visible_end), first, window, block_keys)
        products = tl.dot(query, tl.trans(key), mask, input_precision="ieee")
        peak, weights, decay = update_softmax(products, scale, peak)
        total = total * decay + tl.sum(weights, 1)
        weight_grads = tl.dot(output_grad, tl.trans(value), input_precision="ieee")
        score_grads = (weights * (weight_grads - baseline[:, None])).to(key.dtype)
        grad = tl.dot(score_grads, key, grad * decay[:, None], input_precision="ieee")
    total = add_sinks(total, peak, sinks, tl.program_id(2) * group + row % group)
    store_heads(query_grads, index, exists, grad * (scale * LN_2 / total)[:, None], size)
    tl.store(statistics + 2 * index, peak + tl.log2(total), exists)
    tl.store(statistics + 2 * index + 1, baseline, exists)


@triton.jit
def _load_pairs(pairs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads rows of a float32 [..., 2] tensor, each with one instruction."""
    bits = tl.load(pairs.to(tl.pointer_type(tl.int64)) + index)
    first, second = bits.to(tl.int32), (bits >> 32).to(tl.int32)
    return first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)


@triton.jit
def attention_key_grads(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    dy: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    statistics: tl.tensor,
    key_tiles: tl.tensor,
    readers: tl.tensor,
    visible_ends: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    cache_slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Sums the gradients of consecutive KV slots over every sequence that reads them.

    A prompt's keys have the most readers. They come first for all heads, so that the GPU does not
    end by waiting for them.
    """
    tile, kv_head = key_tiles + 5 * (tl.program_id(0) // kv_heads), tl.program_id(0) % kv_heads
    first_key, count = tl.program_id(1) * block_keys, tl.load(tile + 1)
    if first_key >= count:
        return
    own = first_key + tl.arange(0, block_keys)
    slot = tl.load(tile) + own
    head = kv_head.to(tl.int64) * cache_slots * size
    key = load_heads(keys + head, slot, own < count, size, block_size)
    value = load_heads(values + head, slot, own < count, size, block_size)

    row = tl.arange(0, block_rows)
    key_grad = tl.zeros((block_keys, block_size), tl.float32)
    value_grad = tl.zeros((block_keys, block_size), tl.float32)
    for reader in range(tl.load(tile + 3), tl.load(tile + 4)):
        first_token, tokens = tl.load(readers + 3 * reader), tl.load(readers + 3 * reader + 1)
        # The position of the reader's first query, counted from the tile's first key.
        offset = tl.load(readers + 3 * reader + 2) - tl.load(tile + 2)
        start = tl.maximum(first_key - offset, 0)
        if visible_ends is not None:
            sees_ahead = tl.load(visible_ends + first_token) > 0
            start = tl.where(sees_ahead, 0, start)
        stop = tl.minimum(first_key + block_keys - 1 + window - offset, tokens)
        # A step takes one query head of a block of tokens.
        for step in range(tl.cdiv(tl.maximum(stop - start, 0), block_rows) * group):
            first = start + step // group * block_rows
            token = first_token + tl.minimum(first + row, stop - 1)
            index = token * (kv_heads * group) + (kv_head * group + step % group)
            query = gather_heads(queries, index, size, block_size)
            output_grad = gather_heads(dy, index, size, block_size)
            log_total, baseline = _load_pairs(statistics, index)
            mask = tl.zeros((block_keys, block_rows), tl.float32)
            age = offset + first - first_key
            if age < block_keys - 1 or age + block_rows > window or first + block_rows > stop:
                ages = (age - tl.arange(0, block_keys))[:, None] + row[None, :]
                if visible_ends is not None:
                    ages = tl.where(sees_ahead, tl.maximum(ages, 0), ages)
                is_read = is_visible(ages, window) & (row < stop - first)[None, :]
                mask = tl.where(is_read, 0.0, -float("inf"))
            products = tl.dot(key, tl.trans(query), mask, input_precision="ieee")
            weights = tl.exp2(tl.fma(products, scale, -log_total[None, :]))
            value_grad = tl.dot(
                weights.to(key.dtype), output_grad, value_grad, input_precision="ieee"
            )
            weight_grads = tl.dot(value, tl.trans(output_grad), input_precision="ieee")
            score_grads = (weights * (weight_grads - baseline[None, :])).to(key.dtype)
            key_grad = tl.dot(score_grads, query, key_grad, input_precision="ieee")
    store_heads(key_grads, slot * kv_heads + kv_head, own < count, key_grad * (scale * LN_2), size)
    store_heads(value_grads, slot * kv_heads + kv_head, own < count, value_grad, size)
