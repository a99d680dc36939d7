"""Latent attention in its absorbed form, and the products of single heads around it.

All heads of a token read the same keys, so the rows of a tile are heads of one token. One program
sums such a tile over all its keys, in prefill and in decoding alike, so a token's bits do not
depend on its batch. A key is a latent and a rotated part, which are separate tiles because their
total width is no power of two. Scores are in base 2. src/kernels/gpu/attention_tables.h describes
the tables that list the work.
"""

import triton
import triton.language as tl

from rollmesh.kernels.attention import NO_SCORE, load_heads, store_heads, update_softmax
from rollmesh.kernels.attention_backward import LN_2
from rollmesh.kernels.reductions import fixed_sum


@triton.jit
def _load_queries(
    queries: tl.tuple,
    index: tl.tensor,
    chosen: tl.tensor,
    latent_size: tl.constexpr,
    rope_size: tl.constexpr,
    block_latent: tl.constexpr,
    block_rope: tl.constexpr,
) -> tl.tuple:
    return (
        load_heads(queries[0], index, chosen, latent_size, block_latent),
        load_heads(queries[1], index, chosen, rope_size, block_rope),
    )


@triton.jit
def _load_keys(
    cache: tl.tensor,
    slot: tl.tensor,
    chosen: tl.tensor,
    latent_size: tl.constexpr,
    rope_size: tl.constexpr,
    block_latent: tl.constexpr,
    block_rope: tl.constexpr,
) -> tl.tuple:
    """The latent's tile may run on into the rotated part. Those columns only ever meet zeros."""
    return (
        load_heads(cache, slot, chosen, latent_size + rope_size, block_latent),
        load_heads(cache, slot, chosen, latent_size + rope_size, block_rope, latent_size),
    )


@triton.jit
def _score(rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """Returns the dot products of queries and keys, either way round, over both their parts."""
    scores = tl.dot(rows[0], tl.trans(columns[0]), input_precision="ieee")
    return tl.dot(rows[1], tl.trans(columns[1]), scores, input_precision="ieee")


@triton.jit
def _find_tiled_token(query_tiles: tl.tensor, tile_tokens: tl.constexpr) -> tl.tuple:
    """Returns the row of this program's token, its number of keys, and where their slots begin.

    The number is negative if the tile has no such token.
    """
    tile = query_tiles + 4 * (tl.program_id(0) // tile_tokens)
    own = tl.program_id(0) % tile_tokens
    length = tl.where(own < tl.load(tile + 1), tl.load(tile + 2) + own + 1, -1)
    return tl.load(tile) + own, length, tl.load(tile + 3)


@triton.jit
def latent_attention(
    latent_queries: tl.tensor,
    rope_queries: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    key_slots: tl.tensor,
    query_tiles: tl.tensor,
    decoded: tl.tensor,
    tiled_tokens: tl.tensor,
    tile_tokens: tl.constexpr,
    heads: tl.tensor,
    scale: tl.tensor,
    latent_size: tl.constexpr,
    rope_size: tl.constexpr,
    block_latent: tl.constexpr,
    block_rope: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """The first `tiled_tokens` programs take the tiles of queries, and the rest `decoded`."""
    if tl.program_id(0) < tiled_tokens:
        token, length, offset = _find_tiled_token(query_tiles, tile_tokens)
    else:
        entry = decoded + 5 * (tl.program_id(0) - tiled_tokens)
        token, length, offset = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if length < 0:
        return
    head = tl.program_id(1) * block_rows + tl.arange(0, block_rows)
    index = token.to(tl.int64) * heads + head
    query = _load_queries(
        (latent_queries, rope_queries),
        index,
        head < heads,
        latent_size,
        rope_size,
        block_latent,
        block_rope,
    )
    peak = tl.full((block_rows,), NO_SCORE, tl.float32)
    total = tl.zeros((block_rows,), tl.float32)
    weighted = tl.zeros((block_rows, block_latent), tl.float32)
    for first in range(0, length, block_keys):
        position = first + tl.arange(0, block_keys)
        visible = position < length
        slot = tl.load(key_slots + offset + position, visible, 0)
        key = _load_keys(cache, slot, visible, latent_size, rope_size, block_latent, block_rope)
        products = tl.where(visible[None, :], _score(query, key), -float("inf"))
        peak, weights, decay = update_softmax(products, scale, peak)
        total = total * decay + fixed_sum(weights)
        weighted = tl.dot(
            weights.to(key[0].dtype), key[0], weighted * decay[:, None], input_precision="ieee"
        )
    # A row that pads the batch has no keys, and gives zeros.
    weighted *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    store_heads(output, index, head < heads, weighted, latent_size)


@triton.jit
def latent_query_grads(
    latent_queries: tl.tensor,
    rope_queries: tl.tensor,
    cache: tl.tensor,
    dy: tl.tensor,
    output: tl.tensor,
    latent_grads: tl.tensor,
    rope_grads: tl.tensor,
    statistics: tl.tensor,
    key_slots: tl.tensor,
    query_tiles: tl.tensor,
    tile_tokens: tl.constexpr,
    heads: tl.tensor,
    scale: tl.tensor,
    latent_size: tl.constexpr,
    rope_size: tl.constexpr,
    block_latent: tl.constexpr,
    block_rope: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Also writes each query's log-sum-exp and its dy . output, for the cache's gradient."""
    token, length, offset = _find_tiled_token(query_tiles, tile_tokens)
    if length < 0:
        return
    head = tl.program_id(1) * block_rows + tl.arange(0, block_rows)
    exists = head < heads
    index = token.to(tl.int64) * heads + head
    query = _load_queries(
        (latent_queries, rope_queries),
        index,
        exists,
        latent_size,
        rope_size,
        block_latent,
        block_rope,
    )
    output_grad = load_heads(dy, index, exists, latent_size, block_latent)
    attended = load_heads(output, index, exists, latent_size, block_latent)
    baseline = tl.sum(output_grad.to(tl.float32) * attended.to(tl.float32), 1)

    peak = tl.full((block_rows,), NO_SCORE, tl.float32)
    total = tl.zeros((block_rows,), tl.float32)
    latent_grad = tl.zeros((block_rows, block_latent), tl.float32)
    rope_grad = tl.zeros((block_rows, block_rope), tl.float32)
    for first in range(0, length, block_keys):
        position = first + tl.arange(0, block_keys)
        visible = position < length
        slot = tl.load(key_slots + offset + position, visible, 0)
        key = _load_keys(cache, slot, visible, latent_size, rope_size, block_latent, block_rope)
        products = tl.where(visible[None, :], _score(query, key), -float("inf"))
        peak, weights, decay = update_softmax(products, scale, peak)
        total = total * decay + tl.sum(weights, 1)
        weight_grads = tl.dot(output_grad, tl.trans(key[0]), input_precision="ieee")
        grads = (weights * (weight_grads - baseline[:, None])).to(key[0].dtype)
        latent_grad = tl.dot(grads, key[0], latent_grad * decay[:, None], input_precision="ieee")
        rope_grad = tl.dot(grads, key[1], rope_grad * decay[:, None], input_precision="ieee")
    factor = (scale * LN_2 / total)[:, None]
    store_heads(latent_grads, index, exists, latent_grad * factor, latent_size)
    store_heads(rope_grads, index, exists, rope_grad * factor, rope_size)
    tl.store(statistics + 2 * index, peak + tl.log2(total), exists)
    tl.store(statistics + 2 * index + 1, baseline, exists)


@triton.jit
def latent_cache_grads(
    latent_queries: tl.tensor,
    rope_queries: tl.tensor,
    cache: tl.tensor,
    dy: tl.tensor,
    cache_grads: tl.tensor,
    statistics: tl.tensor,
    key_tiles: tl.tensor,
    readers: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    latent_size: tl.constexpr,
    rope_size: tl.constexpr,
    block_latent: tl.constexpr,
    block_rope: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Sums the gradients of consecutive slots over every sequence that reads them.

    A latent is both a key and a value, so one sum takes both of its gradients.
    """
    tile = key_tiles + 5 * tl.program_id(0)
    first_key, count = tl.program_id(1) * block_keys, tl.load(tile + 1)
    if first_key >= count:
        return
    own = first_key + tl.arange(0, block_keys)
    slot = tl.load(tile) + own
    key = _load_keys(cache, slot, own < count, latent_size, rope_size, block_latent, block_rope)

    latent_grad = tl.zeros((block_keys, block_latent), tl.float32)
    rope_grad = tl.zeros((block_keys, block_rope), tl.float32)
    for reader in range(tl.load(tile + 3), tl.load(tile + 4)):
        first_token, tokens = tl.load(readers + 3 * reader), tl.load(readers + 3 * reader + 1)
        # The position of the reader's first query, counted from the tile's first key.
        offset = tl.load(readers + 3 * reader + 2) - tl.load(tile + 2)
        stop = tokens * heads
        for first_row in range(tl.maximum(first_key - offset, 0) * heads, stop, block_rows):
            row = first_row + tl.arange(0, block_rows)
            index = first_token.to(tl.int64) * heads + row
            query = _load_queries(
                (latent_queries, rope_queries),
                index,
                row < stop,
                latent_size,
                rope_size,
                block_latent,
                block_rope,
            )
            output_grad = load_heads(dy, index, row < stop, latent_size, block_latent)
            log_total = tl.load(statistics + 2 * index, row < stop, 0.0)
            baseline = tl.load(statistics + 2 * index + 1, row < stop, 0.0)
            weights = tl.exp2(_score(key, query) * scale - log_total[None, :])
            weights = tl.where((offset + row // heads)[None, :] >= own[:, None], weights, 0.0)
            weight_grads = tl.dot(key[0], tl.trans(output_grad), input_precision="ieee")
            grads = weights * (weight_grads - baseline[None, :]) * (scale * LN_2)
            weights, grads = weights.to(key[0].dtype), grads.to(key[0].dtype)
            latent_grad = tl.dot(weights, output_grad, latent_grad, input_precision="ieee")
            latent_grad = tl.dot(grads, query[0], latent_grad, input_precision="ieee")
            rope_grad = tl.dot(grads, query[1], rope_grad, input_precision="ieee")
    store_heads(cache_grads, slot, own < count, latent_grad, latent_size + rope_size)
    tl.debug_barrier()  # the latent's tile may run on into the rotated part, which must come last
    store_heads(cache_grads, slot, own < count, rope_grad, latent_size + rope_size, latent_size)


@triton.jit
def write_cache(
    x: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    cache_slots: tl.tensor,
    size: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A token with a negative slot pads a CUDA graph's batch, and is not written to the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + token)
    for first in range(0, size, block):
        column = first + tl.arange(0, block)
        values = tl.load(x + (token * tl.num_programs(1) + head) * size + column, column < size)
        cells = cache + (head * cache_slots + slot) * size + column
        tl.store(cells, values, (column < size) & (slot >= 0))


@triton.jit
def head_linear(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_row_stride: tl.tensor,
    x_head_stride: tl.tensor,
    weight_head_stride: tl.tensor,
    weight_stride: tl.tensor,
    is_transposed: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
) -> None:
    """Multiplies each head of x by its own matrix, which is [inputs, outputs] if transposed."""
    head = tl.program_id(2).to(tl.int64)
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    column = (tl.program_id(1) * block_outputs + tl.arange(0, block_outputs))[None, :]
    x += row.to(tl.int64) * x_row_stride + head * x_head_stride
    weight += head * weight_head_stride
    total = tl.zeros((block_rows, block_outputs), tl.float32)
    for first in range(0, inputs, block_inputs):
        depth = first + tl.arange(0, block_inputs)
        x_tile = tl.load(x + depth[None, :], (row < rows) & (depth[None, :] < inputs), 0.0)
        if is_transposed:
            cells = depth[:, None] * weight_stride + column
        else:
            cells = column * weight_stride + depth[:, None]
        weights = tl.load(weight + cells, (depth[:, None] < inputs) & (column < outputs), 0.0)
        total = tl.dot(x_tile, weights, total, input_precision="ieee")
    y += (row.to(tl.int64) * tl.num_programs(2) + head) * outputs
    tl.store(y + column, total, (row < rows) & (column < outputs))
