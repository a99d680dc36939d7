"""The gated delta rule, token by token, with a block of a state's columns in registers.

Prefill, decoding and training launch the same variant of `delta_rule`, so its sums have one order.
The backward pass follows kernels/cpu/simd/delta_net.h, which explains it.
"""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.states import read_segment


@triton.jit
def compute_gates(
    beta_logits: tl.tensor,
    decay_logits: tl.tensor,
    log_rates: tl.tensor,
    biases: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    index = tl.program_id(0) * block + tl.arange(0, block)
    inside = index < count
    head = index % heads
    source = (index // heads) * token_stride + (head // group) * head_stride + head % group
    beta = tl.sigmoid(tl.load(beta_logits + source, inside, 0).to(tl.float32))
    x = tl.load(decay_logits + source, inside, 0).to(tl.float32) + tl.load(biases + head)
    # Adding 1 would round away most digits of a small term, so that case uses the series.
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    decay = tl.exp(-tl.exp(tl.load(log_rates + head)) * (tl.maximum(x, 0) + log1p))
    tl.store(gates + 2 * index, beta, inside)
    tl.store(gates + 2 * index + 1, decay, inside)


@triton.jit
def _locate_state(
    slot: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
) -> tl.tensor:
    """Returns the offset of the program's value head's matrix in a slot."""
    head = tl.program_id(1).to(tl.int64)
    return (head // group * slots + slot) * slot_stride + head % group * (key_size * value_size)


@triton.jit
def _load_gates(gates: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(gates + 2 * at), tl.load(gates + 2 * at + 1)


@triton.jit
def _sum_rows(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def delta_rule(
    segments: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    first, tokens, start_slot, end_slot = read_segment(segments)
    heads = tl.num_programs(1)
    row = tl.arange(0, block_rows)[:, None]
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)[None, :]
    is_row, is_column = row < key_size, column < value_size
    states += row * value_size + column
    start = _locate_state(start_slot, slots, slot_stride, group, key_size, value_size)
    state = tl.load(states + start, is_row & is_column & (start_slot >= 0), 0)

    # `at` counts the value heads of all tokens. Each turn loads the next token's inputs, so that
    # they arrive while it computes.
    at = first * heads + tl.program_id(1)
    query = tl.load(queries + at // group * key_size + row, is_row, 0)
    key = tl.load(keys + at // group * key_size + row, is_row, 0)
    value = tl.load(values + at * value_size + column, is_column, 0)
    beta, decay = _load_gates(gates, at)
    for token in range(tokens):
        ahead = tl.where(token + 1 < tokens, at + heads, at)
        next_query = tl.load(queries + ahead // group * key_size + row, is_row, 0)
        next_key = tl.load(keys + ahead // group * key_size + row, is_row, 0)
        next_value = tl.load(values + ahead * value_size + column, is_column, 0)
        next_beta, next_decay = _load_gates(gates, ahead)
        state *= decay
        state = tl.fma(key, beta * (value - _sum_rows(state * key)), state)
        tl.store(y + at * value_size + column, _sum_rows(state * query), is_column)
        at, query, key, value = ahead, next_query, next_key, next_value
        beta, decay = next_beta, next_decay
    end = _locate_state(end_slot, slots, slot_stride, group, key_size, value_size)
    tl.store(states + end, state, is_row & is_column & (end_slot >= 0))


@triton.jit
def differentiate_values(
    segments: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    state_grads: tl.tensor,
    dy: tl.tensor,
    errors: tl.tensor,
    value_grads: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    checkpoints: tl.tensor,
    gate_grads: tl.tensor,
    initial_grads: tl.tensor,
    gate_parts: tl.constexpr,
    checkpoint_tokens: tl.constexpr,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Writes the errors, and the gradients of the values, the gates and the starting state."""
    tl.static_assert((value_size + block_columns - 1) // block_columns <= gate_parts)
    first, tokens, start_slot, end_slot = read_segment(segments)
    head, heads = tl.program_id(1), tl.num_programs(1)
    row = tl.arange(0, block_rows)[:, None]
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)[None, :]
    is_row, is_column = row < key_size, column < value_size
    element, inside = row * value_size + column, is_row & is_column
    # The batch's rows decide where the checkpoints are, so no two segments have the same one.
    checkpoints += head * (key_size * value_size) + element
    checkpoint_stride = heads * (key_size * value_size)

    start = _locate_state(start_slot, slots, slot_stride, group, key_size, value_size)
    state = tl.load(states + start + element, inside & (start_slot >= 0), 0)
    for token in range(tokens):
        at = (first + token) * heads + head
        key = tl.load(keys + at // group * key_size + row, is_row, 0)
        value = tl.load(values + at * value_size + column, is_column, 0)
        beta, decay = _load_gates(gates, at)
        state *= decay
        error = value - _sum_rows(state * key)
        tl.store(errors + at * value_size + column, error, is_column)
        state = tl.fma(key, beta * error, state)
        if (first + token) % checkpoint_tokens == 0:
            tl.store(
                checkpoints + (first + token) // checkpoint_tokens * checkpoint_stride,
                state,
                inside,
            )
    tl.debug_barrier()

    end = _locate_state(end_slot, slots, slot_stride, group, key_size, value_size)
    grad = tl.load(state_grads + end + element, inside & (end_slot >= 0), 0)
    overlap = _sum_rows(grad * state)
    for done in range(tokens):
        batch_row = first + tokens - 1 - done
        at = batch_row * heads + head
        query = tl.load(queries + at // group * key_size + row, is_row, 0)
        key = tl.load(keys + at // group * key_size + row, is_row, 0)
        output_grad = tl.load(dy + at * value_size + column, is_column, 0).to(tl.float32)
        value = tl.load(values + at * value_size + column, is_column, 0)
        error = tl.load(errors + at * value_size + column, is_column, 0)
        beta, decay = _load_gates(gates, at)
        overlap += output_grad * tl.load(output + at * value_size + column, is_column, 0)
        grad = tl.fma(query, output_grad, grad)
        if batch_row % checkpoint_tokens == 0:
            saved = checkpoints + batch_row // checkpoint_tokens * checkpoint_stride
            overlap = _sum_rows(grad * tl.load(saved, inside, 0))
        update_grad = _sum_rows(grad * key)
        value_grad = beta * update_grad
        overlap -= value * value_grad
        tl.store(value_grads + at * value_size + column, value_grad, is_column)
        part = gate_grads + 2 * at * gate_parts + tl.program_id(2)
        tl.store(part, tl.sum(tl.sum(update_grad * error, 1), 0))
        tl.store(part + gate_parts, tl.sum(tl.sum(overlap, 1), 0))
        grad = tl.fma(key, -value_grad, grad) * decay
    own = _locate_state(
        tl.program_id(0),
        tl.num_programs(0),
        group * key_size * value_size,
        group,
        key_size,
        value_size,
    )
    tl.store(initial_grads + own + element, grad, inside)


@triton.jit
def differentiate_keys(
    segments: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    state_grads: tl.tensor,
    dy: tl.tensor,
    errors: tl.tensor,
    value_grads: tl.tensor,
    query_grads: tl.tensor,
    key_grads: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Writes each value head's gradients of the queries and keys, from the state's transpose."""
    first, tokens, start_slot, end_slot = read_segment(segments)
    head, heads = tl.program_id(1), tl.num_programs(1)
    row = tl.arange(0, block_rows)[:, None]
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)[None, :]
    is_row, is_column = row < value_size, column < key_size
    element, inside = column * value_size + row, is_row & is_column

    start = _locate_state(start_slot, slots, slot_stride, group, key_size, value_size)
    state = tl.load(states + start + element, inside & (start_slot >= 0), 0)
    for token in range(tokens):
        at = (first + token) * heads + head
        key = tl.load(keys + at // group * key_size + column, is_column, 0)
        error = tl.load(errors + at * value_size + row, is_row, 0)
        value_grad = tl.load(value_grads + at * value_size + row, is_row, 0)
        output_grad = tl.load(dy + at * value_size + row, is_row, 0).to(tl.float32)
        beta, decay = _load_gates(gates, at)
        state *= decay
        tl.store(key_grads + at * key_size + column, -_sum_rows(state * value_grad), is_column)
        state = tl.fma(error, beta * key, state)
        tl.store(query_grads + at * key_size + column, _sum_rows(state * output_grad), is_column)
    tl.debug_barrier()

    end = _locate_state(end_slot, slots, slot_stride, group, key_size, value_size)
    grad = tl.load(state_grads + end + element, inside & (end_slot >= 0), 0)
    for done in range(tokens):
        at = (first + tokens - 1 - done) * heads + head
        query = tl.load(queries + at // group * key_size + column, is_column, 0)
        key = tl.load(keys + at // group * key_size + column, is_column, 0)
        error = tl.load(errors + at * value_size + row, is_row, 0)
        value_grad = tl.load(value_grads + at * value_size + row, is_row, 0)
        output_grad = tl.load(dy + at * value_size + row, is_row, 0).to(tl.float32)
        key_grad = tl.load(key_grads + at * key_size + column, is_column, 0)
        beta, decay = _load_gates(gates, at)
        grad = tl.fma(output_grad, query, grad)
        key_grad += beta * _sum_rows(grad * error)
        tl.store(key_grads + at * key_size + column, key_grad, is_column)
        grad = tl.fma(value_grad, -key, grad) * decay
