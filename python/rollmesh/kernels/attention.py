"""Paged attention with one order of summation for prefill, decoding and training.

A query's keys are cut into chunks at fixed positions of its sequence. Each chunk is summed with an
online softmax, one block of keys after another, and the chunks' sums are then merged in order. A
block that a query cannot see leaves its sums exactly as they were, so the query's bits do not
depend on the other rows of its tile.

The rows of a tile are the query heads that share one KV head, for one token after another. Scores
are in base 2. src/kernels/gpu/attention_tables.h describes the tables that list the work.
"""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.reductions import fixed_sum, split_columns

# The maximum of no scores. It is finite, so that the difference of two such maxima is not NaN.
NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_heads(
    tensor: tl.tensor,
    index: tl.tensor,
    chosen: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    first_column: tl.constexpr = 0,
) -> tl.tensor:
    """Loads rows of a [..., size] tensor. Other rows are zeros, since their memory may hold NaN."""
    column = first_column + tl.arange(0, block_size)[None, :]
    cells = index[:, None].to(tl.int64) * size + column
    return tl.load(tensor + cells, chosen[:, None] & (column < size), 0.0)


@triton.jit
def store_heads(
    tensor: tl.tensor,
    index: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    first_column: tl.constexpr = 0,
) -> None:
    column = first_column + tl.arange(0, rows.shape[1])[None, :]
    cells = index[:, None].to(tl.int64) * size + column
    tl.store(tensor + cells, rows, chosen[:, None] & (column < size))


@triton.jit
def find_window_start(position: tl.tensor, window: tl.tensor, unit: tl.constexpr) -> tl.tensor:
    """Returns the first position that a query sees, rounded down to a multiple of `unit`."""
    return tl.maximum(position - window + 1, 0) // unit * unit


@triton.jit
def gather_heads(
    tensor: tl.tensor, index: tl.tensor, size: tl.constexpr, block_size: tl.constexpr
) -> tl.tensor:
    """A faster `load_heads`, for rows that have all been written."""
    column = tl.arange(0, block_size)[None, :]
    cells = (tensor + column) + index[:, None].to(tl.int64) * size
    return tl.load(cells) if size == block_size else tl.load(cells, column < size, 0.0)


@triton.jit
def load_slots(
    slots: tl.tensor, first: tl.tensor, stop: tl.tensor, block_keys: tl.constexpr
) -> tl.tensor:
    """Returns a block's slots. The last key stands in for those after it, which no query sees."""
    return tl.load(slots + tl.minimum(first + tl.arange(0, block_keys), stop - 1))


@triton.jit
def is_visible(ages: tl.tensor, window: tl.tensor) -> tl.tensor:
    """A key's age is the query's position less its own."""
    # A negative age becomes a large unsigned number, so one comparison tests both ends.
    return ages.to(tl.uint32) < window.to(tl.uint32)


@triton.jit
def make_mask(
    rows: tl.tuple, first: tl.tensor, window: tl.tensor, block_keys: tl.constexpr
) -> tl.tensor:
    """Returns the additive mask of the block of keys at position `first`.

    `rows` holds the queries' positions, and the least and the greatest of those. All queries see
    most blocks whole, and skip the comparisons. The mask is the start of the scores' sum, because a
    branch between two products makes Triton lay both out badly.

    `rows` may have a fourth entry, the position up to which the queries also see later keys.
    """
    positions, least, greatest = rows[0], rows[1], rows[2]
    mask = tl.zeros((positions.shape[0], block_keys), tl.float32)
    if greatest - first >= window or first + block_keys - 1 > least:
        ages = (positions - first)[:, None] - tl.arange(0, block_keys)[None, :]
        if len(rows) > 3:
            is_ahead = first + tl.arange(0, block_keys)[None, :] < rows[3]
            ages = tl.where(is_ahead, tl.maximum(ages, 0), ages)
        mask = tl.where(is_visible(ages, window), 0.0, -float("inf"))
    return mask


@triton.jit
def update_softmax(
    products: tl.tensor, scale: tl.tensor, peak: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the new maximum score, the block's weights, and the factor for the earlier sums."""
    new_peak = tl.maximum(peak, tl.max(products, 1) * scale)
    weights = tl.exp2(tl.fma(products, scale, -new_peak[:, None]))
    return new_peak, weights, tl.exp2(peak - new_peak)


@triton.jit
def _make_sums(rows: tl.constexpr, block_size: tl.constexpr) -> tl.tuple:
    """Returns the sums over no keys: the maximum score, the weights and the weighted values."""
    return (
        tl.full((rows,), NO_SCORE, tl.float32),
        tl.zeros((rows,), tl.float32),
        tl.zeros((rows, block_size), tl.float32),
    )


@triton.jit
def _load_sums(
    scratch: tl.tuple,
    index: tl.tensor,
    chosen: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    first_column: tl.constexpr = 0,
) -> tl.tuple:
    statistics, partials = scratch
    return (
        tl.load(statistics + 2 * index, chosen, NO_SCORE),
        tl.load(statistics + 2 * index + 1, chosen, 0.0),
        load_heads(partials, index, chosen, size, block_size, first_column),
    )


@triton.jit
def _store_sums(
    scratch: tl.tuple,
    index: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tuple,
    size: tl.constexpr,
    first_column: tl.constexpr = 0,
) -> None:
    statistics, partials = scratch
    peak, total, weighted = sums
    tl.store(statistics + 2 * index, peak, chosen)
    tl.store(statistics + 2 * index + 1, total, chosen)
    store_heads(partials, index, chosen, weighted, size, first_column)


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    peak = tl.maximum(earlier[0], later[0])
    first, second = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    return (
        peak,
        earlier[1] * first + later[1] * second,
        earlier[2] * first[:, None] + later[2] * second[:, None],
    )


@triton.jit
def add_sinks(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Adds the weight of each row's attention sink, if there are any, to its total weight."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    return total


@triton.jit
def _normalize(sums: tl.tuple, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A row that pads the batch has no keys, and gives zeros."""
    total = add_sinks(sums[1], sums[0], sinks, head)
    return sums[2] * (1 / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def _attend(
    sums: tl.tuple,
    query: tl.tensor,
    rows: tl.tuple,
    sequence: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    block_keys: tl.constexpr,
) -> tl.tuple:
    """Adds the keys at positions [start, stop) to the sums. `start` must begin a block."""
    keys, values, slots = sequence
    peak, total, weighted = sums
    for first in range(start, stop, block_keys):
        slot = load_slots(slots, first, stop, block_keys)
        key = gather_heads(keys, slot, size, query.shape[1])
        mask = make_mask(rows, first, window, block_keys)
        products = tl.dot(query, tl.trans(key), mask, input_precision="ieee")
        peak, weights, decay = update_softmax(products, scale, peak)
        total = total * decay + fixed_sum(weights)
        value = gather_heads(values, slot, size, query.shape[1])
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )
    return peak, total, weighted


@triton.jit
def _find_rows(
    first_token: tl.tensor, first_row: tl.tensor, group: tl.tensor, block_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's token and its head within the group, given the address of `first_token`.

    The load is volatile so that each call computes these anew. Otherwise the compiler would keep
    every row's addresses in registers, and spill them, while it runs over the keys.
    """
    row = tl.load(first_token, volatile=True) * group + first_row + tl.arange(0, block_rows)
    return row // group, row % group


@triton.jit
def _finish_chunk(
    sums: tl.tuple,
    scratch: tl.tuple,
    output: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    is_first: tl.tensor,
    is_last: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Merges a chunk's sums into those in `scratch`, or into the output after the last chunk.

    It takes half of the columns at a time, since registers have no room for two whole tiles.
    """
    rows: tl.constexpr = sums[2].shape[0]
    width: tl.constexpr = sums[2].shape[1] // 2
    own = tl.arange(0, rows)
    halves = split_columns(sums[2])
    for half in tl.static_range(2):
        merged = (sums[0], sums[1], halves[half])
        if not is_first:
            merged = _merge(_load_sums(scratch, own, exists, size, width, half * width), merged)
        if is_last:
            store_heads(output, index, exists, _normalize(merged, sinks, head), size, half * width)
        else:
            tl.debug_barrier()  # the thread that writes a sum need not be the one that reads it
            if half == 0:
                store_heads(scratch[1], own, exists, merged[2], size)
            else:
                _store_sums(scratch, own, exists, merged, size, width)
                tl.debug_barrier()


@triton.jit
def prefill_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    key_slots: tl.tensor,
    query_tiles: tl.tensor,
    visible_ends: tl.tensor,
    sinks: tl.tensor,
    chunk_keys: tl.constexpr,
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
    """Attends from consecutive tokens of one sequence.

    The merged sums of the earlier chunks wait in memory, since registers have no room for them.
    """
    tile = query_tiles + 4 * tl.program_id(0)
    first_token, tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_row = tl.program_id(1) * block_rows
    if first_row >= tokens * group:
        return
    kv_head = tl.program_id(2)
    token, member = _find_rows(tile, first_row, group, block_rows)
    index = (token * kv_heads + kv_head) * group + member
    query = load_heads(queries, index, token < first_token + tokens, size, block_size)
    head = kv_head.to(tl.int64) * cache_slots * size
    sequence = (keys + head, values + head, key_slots + tl.load(tile + 3))
    first_sum = (first_token.to(tl.int64) * kv_heads + kv_head * tokens) * group + first_row
    scratch = (statistics + 2 * first_sum, partials + first_sum * size)

    least = first_position + first_row // group
    start = find_window_start(least, window, block_keys)
    stop = first_position + tl.minimum(tl.cdiv(first_row + block_rows, group), tokens)
    if visible_ends is not None:
        visible_end = tl.load(visible_ends + first_token)
        stop = tl.maximum(stop, visible_end)
    for chunk in tl.range(start // chunk_keys * chunk_keys, stop, chunk_keys, disable_licm=True):
        begin, end = tl.maximum(chunk, start), tl.minimum(chunk + chunk_keys, stop)
        token, member = _find_rows(tile, first_row, group, block_rows)
        rows: tl.tuple = (first_position + token - first_token, least, stop - 1)
        if visible_ends is not None:
            rows = (rows[0], least, stop - 1, visible_end)
        sums = _make_sums(block_rows, block_size)
        sums = _attend(sums, query, rows, sequence, begin, end, window, scale, size, block_keys)
        token, member = _find_rows(tile, first_row, group, block_rows)
        index = (token * kv_heads + kv_head) * group + member
        exists = token < first_token + tokens
        query_head = kv_head * group + member
        _finish_chunk(
            sums,
            scratch,
            output,
            index,
            exists,
            chunk <= start,
            end == stop,
            sinks,
            query_head,
            size,
        )


@triton.jit
def decode_attention_chunks(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    key_slots: tl.tensor,
    decoded: tl.tensor,
    chunks: tl.tensor,
    chunk_keys: tl.constexpr,
    kv_heads: tl.tensor,
    group: tl.tensor,
    cache_slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The first half of decoding: sums each chunk of keys, for all the tokens that share it.

    The amount of work is read from the table, so one CUDA graph serves batches of any lengths.
    """
    wait_for_inputs(overlaps)
    for work in range(tl.program_id(0), tl.load(chunks) * kv_heads, tl.num_programs(0)):
        chunk, kv_head = chunks + 4 * (1 + work // kv_heads), work % kv_heads
        first, tokens = tl.load(chunk), tl.load(chunk + 1)
        begin, end = tl.load(chunk + 2), tl.load(chunk + 3)
        head = kv_head.to(tl.int64) * cache_slots * size
        sequence = (keys + head, values + head, key_slots + tl.load(decoded + 5 * first + 2))
        for first_row in tl.range(0, tokens * group, block_rows, disable_licm=True):
            token, member = _find_rows(chunk, first_row, group, block_rows)
            exists = token < first + tokens
            positions = tl.load(decoded + 5 * token + 1, exists, 1 << 30) - 1
            rows = (positions, tl.min(positions), tl.max(positions))
            start = tl.maximum(begin, find_window_start(rows[1], window, block_keys))
            if start < end:
                query_row = tl.load(decoded + 5 * token, exists, 0)
                index = (query_row * kv_heads + kv_head) * group + member
                query = load_heads(queries, index, exists, size, block_size)
                sums = _make_sums(block_rows, block_size)
                sums = _attend(
                    sums, query, rows, sequence, start, end, window, scale, size, block_keys
                )
                token, member = _find_rows(chunk, first_row, group, block_rows)
                exists = token < first + tokens
                partial = tl.load(decoded + 5 * token + 3, exists, 0) + begin // chunk_keys
                index = (partial * kv_heads + kv_head) * group + member
                _store_sums((statistics, partials), index, exists, sums, size)


@triton.jit
def decode_attention_merge(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    key_slots: tl.tensor,
    decoded: tl.tensor,
    sinks: tl.tensor,
    chunk_keys: tl.constexpr,
    kv_heads: tl.tensor,
    group: tl.tensor,
    cache_slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    block_size: tl.constexpr,
    block_heads: tl.constexpr,
    block_keys: tl.constexpr,
    block_merged: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The second half of decoding: merges one token's chunks.

    If the keys that the token shares with others end inside a chunk, it first continues that
    chunk's sums over its own keys.
    """
    wait_for_inputs(overlaps)
    token = decoded + 5 * tl.program_id(0)
    length, shared = tl.load(token + 1), tl.load(token + 4)
    heads, first_head = kv_heads * group, tl.program_id(1) * group
    first_query = tl.load(token) * heads + first_head
    first_partial = tl.load(token + 3) * heads + first_head
    scratch = (statistics, partials)
    start = find_window_start(length - 1, window, block_keys)

    stop = tl.minimum((shared // chunk_keys + 1) * chunk_keys, length)
    if shared > 0 and start < stop:
        head = tl.program_id(1).to(tl.int64) * cache_slots * size
        sequence = (keys + head, values + head, key_slots + tl.load(token + 2))
        for first_row in tl.range(0, group, block_heads, disable_licm=True):
            row = first_row + tl.arange(0, block_heads)
            index = first_partial + shared // chunk_keys * heads + row
            query = load_heads(queries, first_query + row, row < group, size, block_size)
            sums = _load_sums(scratch, index, (row < group) & (start < shared), size, block_size)
            rows = (tl.full((block_heads,), length - 1, tl.int32), length - 1, length - 1)
            begin = tl.maximum(shared, start)
            sums = _attend(
                sums, query, rows, sequence, begin, stop, window, scale, size, block_keys
            )
            # The thread that writes a sum need not be the one that reads it.
            tl.debug_barrier()
            _store_sums(scratch, index, row < group, sums, size)
        tl.debug_barrier()

    for first_row in range(0, group, block_merged):
        own = first_row + tl.arange(0, block_merged)
        merged = _make_sums(block_merged, block_size)
        for chunk in range(start // chunk_keys, tl.cdiv(length, chunk_keys)):
            partial = first_partial + chunk * heads + own
            merged = _merge(merged, _load_sums(scratch, partial, own < group, size, block_size))
        attended = _normalize(merged, sinks, first_head + own % group)
        store_heads(output, first_query + own, own < group, attended, size)


@triton.jit
def list_key_slots(runs: tl.tensor, key_slots: tl.tensor, block: tl.constexpr) -> None:
    """Expands runs of KV cache slots into one slot for each key."""
    run = runs + 3 * tl.program_id(0)
    offset, first_slot, count = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    for first in range(0, count, block):
        index = first + tl.arange(0, block)
        tl.store(key_slots + offset + index, first_slot + index, index < count)
