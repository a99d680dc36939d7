"""SiLU of a causal depthwise convolution, which continues each sequence's history of inputs."""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.states import read_segment

_MAX_TAPS = tl.constexpr(8)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    history: tl.tensor,
    has_history: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    token_stride: tl.tensor,
    size: tl.constexpr,
    taps: tl.constexpr,
) -> tl.tensor:
    """Loads the inputs of some tokens of a segment. A negative token lies in the history."""
    own = tl.load(x + token * token_stride, inside & (token >= 0) & (token < tokens), 0)
    earlier = tl.load(history + (token + taps - 1) * size, inside & has_history & (token < 0), 0)
    return tl.where(token < 0, earlier, own.to(tl.float32))


@triton.jit
def _sum_taps(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    has_history: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    token_stride: tl.tensor,
    size: tl.constexpr,
    taps: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((token.shape[0], inside.shape[1]), tl.float32)
    for tap in tl.static_range(taps):
        source = token + (tap - taps + 1)
        inputs = _load_inputs(
            x, history, has_history, source, tokens, inside, token_stride, size, taps
        )
        total = tl.fma(inputs, tl.load(weight + tap, inside, 0), total)
    return total


@triton.jit
def causal_conv(
    segments: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    y: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    size: tl.constexpr,
    taps: tl.constexpr,
    block_tokens: tl.constexpr,
    block_columns: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    first, tokens, start_slot, end_slot = read_segment(segments)
    head, width = tl.program_id(1).to(tl.int64), tl.num_programs(1).to(tl.int64) * size
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)[None, :]
    inside = column < size
    x += first * token_stride + head * head_stride + column
    y += first * width + head * size + column
    weight += (head * size + column) * taps
    history += head * slots * slot_stride + column
    earlier, has_earlier = history + start_slot * slot_stride, start_slot >= 0
    for done in range(0, tokens, block_tokens):
        token = done + tl.arange(0, block_tokens)[:, None].to(tl.int64)
        total = _sum_taps(
            x, weight, earlier, has_earlier, token, tokens, inside, token_stride, size, taps
        )
        tl.store(y + token * width, total * tl.sigmoid(total), inside & (token < tokens))

    row = tl.arange(0, _MAX_TAPS)[:, None].to(tl.int64)
    token = tokens + row - (taps - 1)
    newest = _load_inputs(x, earlier, has_earlier, token, tokens, inside, token_stride, size, taps)
    # The slots may be the same, so all threads must have read the history before any overwrites it.
    tl.debug_barrier()
    tl.store(
        history + end_slot * slot_stride + row * size,
        newest,
        inside & (row < taps - 1) & (end_slot >= 0),
    )


@triton.jit
def causal_conv_backward(
    segments: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    history_grad: tl.tensor,
    sum_grads: tl.tensor,
    dx: tl.tensor,
    weight_grads: tl.tensor,
    initial_grads: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    size: tl.constexpr,
    taps: tl.constexpr,
    block_tokens: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """`sum_grads` is scratch memory. Each segment has its own row of `weight_grads`."""
    first, tokens, start_slot, end_slot = read_segment(segments)
    segment, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    width = tl.num_programs(1).to(tl.int64) * size
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)[None, :]
    inside = column < size
    channel = head * size + column
    x += first * token_stride + head * head_stride + column
    dx += first * token_stride + head * head_stride + column
    dy += first * width + channel
    sum_grads += first * width + channel
    weight += channel * taps
    earlier, has_earlier = (
        history + (head * slots + start_slot) * slot_stride + column,
        start_slot >= 0,
    )

    tap_row = tl.arange(0, _MAX_TAPS)[:, None]
    weight_grad = tl.zeros((_MAX_TAPS, block_columns), tl.float32)
    for done in range(0, tokens, block_tokens):
        token = done + tl.arange(0, block_tokens)[:, None].to(tl.int64)
        total = _sum_taps(
            x, weight, earlier, has_earlier, token, tokens, inside, token_stride, size, taps
        )
        sigmoid = tl.sigmoid(total)
        grad = tl.load(dy + token * width, inside & (token < tokens), 0).to(tl.float32)
        grad *= sigmoid * (1 + total * (1 - sigmoid))
        tl.store(sum_grads + token * width, grad, inside & (token < tokens))
        if weight_grads is not None:
            for tap in tl.static_range(taps):
                source = token + (tap - taps + 1)
                inputs = _load_inputs(
                    x, earlier, has_earlier, source, tokens, inside, token_stride, size, taps
                )
                weight_grad += tl.where(tap_row == tap, tl.sum(grad * inputs, 0)[None, :], 0)
    if weight_grads is not None:
        tl.store(
            weight_grads + (segment * width + channel) * taps + tap_row,
            weight_grad,
            inside & (tap_row < taps),
        )
    tl.debug_barrier()

    # This loop covers the history and then the segment's own inputs, of which the last ones are the
    # history that the segment leaves.
    history_grad += (head * slots + end_slot) * slot_stride + column
    initial_grads += (head * tl.num_programs(0) + segment) * (taps - 1) * size + column
    for done in range(0, tokens + taps - 1, block_tokens):
        row = done + tl.arange(0, block_tokens)[:, None].to(tl.int64)
        token = row - (taps - 1)
        is_left = (row >= tokens) & (token < tokens) & (end_slot >= 0)
        input_grad = tl.load(history_grad + (row - tokens) * size, inside & is_left, 0)
        for tap in tl.static_range(taps):
            reader = row - tap
            later = tl.load(
                sum_grads + reader * width, inside & (reader >= 0) & (reader < tokens), 0
            )
            input_grad = tl.fma(later, tl.load(weight + tap, inside, 0), input_grad)
        tl.store(initial_grads + row * size, input_grad, inside & (token < 0))
        tl.store(dx + token * token_stride, input_grad, inside & (token >= 0) & (token < tokens))
