"""Elementwise functions: the MLP's activation, a sigmoid gate, and the soft cap of logits.

The activation is x * sigmoid(linear * x + cubic * x^3), with or without a gate. In its `clamped`
form, gates and ups alternate along a row, both are limited, and up gains 1.
"""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs


@triton.jit
def _locate(
    row: tl.tensor, column: tl.tensor, width: tl.tensor, gated: tl.constexpr, clamped: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of the gates and of the ups for the outputs at `row + column`."""
    gates = (2 * row if gated else row) + (2 * column if clamped else column)
    return gates, gates + (1 if clamped else width)


@triton.jit
def _limit(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Returns the smaller of each value and the limit. Unlike `tl.minimum`, it keeps NaN."""
    return tl.where(values > limit, limit, values)


@triton.jit
def activate(
    x: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    gated: tl.constexpr,
    clamped: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    row = tl.program_id(0).to(tl.int64) * width
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    gates, ups = _locate(row, column, width, gated, clamped)
    gate = tl.load(x + gates, inside).to(tl.float32)
    if clamped:
        gate = _limit(gate, limit)
    values = gate * tl.sigmoid(gate * (linear + cubic * gate * gate))
    if gated:
        up = tl.load(x + ups, inside).to(tl.float32)
        values *= 1 - _limit(-_limit(up, limit), limit) if clamped else up
    tl.store(y + row + column, values, inside)


@triton.jit
def activate_backward(
    dy: tl.tensor,
    x: tl.tensor,
    dx: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    gated: tl.constexpr,
    clamped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    gates, ups = _locate(row, column, width, gated, clamped)
    raw_gate = tl.load(x + gates, inside).to(tl.float32)
    gate = _limit(raw_gate, limit) if clamped else raw_gate
    grad = tl.load(dy + row + column, inside).to(tl.float32)
    square = cubic * gate * gate
    sigmoid = tl.sigmoid(gate * (linear + square))
    if gated:
        up, up_grad = tl.load(x + ups, inside).to(tl.float32), grad * gate * sigmoid
        if clamped:
            up_grad = tl.where(tl.abs(up) > limit, 0.0, up_grad)
            up = tl.where(raw_gate > limit, 0.0, 1 - _limit(-_limit(up, limit), limit))
        tl.store(dx + ups, up_grad, inside)
        grad *= up
    slope = sigmoid * (1 + gate * (1 - sigmoid) * (linear + 3 * square))
    tl.store(dx + gates, grad * slope, inside)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A row of `x` is heads of `size` values. The strides are those of `gates`."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    source = token * token_stride + column // size * head_stride + column % size
    gate = tl.sigmoid(tl.load(gates + source, inside).to(tl.float32))
    values = tl.load(x + token * width + column, inside).to(tl.float32)
    tl.store(y + token * width + column, values * gate, inside)


@triton.jit
def soft_cap(
    x: tl.tensor, width: tl.tensor, stride: tl.tensor, cap: tl.tensor, block: tl.constexpr
) -> None:
    """Replaces each value by cap * tanh(value / cap)."""
    column = tl.program_id(1) * block + tl.arange(0, block)
    cells = x + tl.program_id(0).to(tl.int64) * stride + column
    u = tl.load(cells, column < width, 0.0) / cap
    small = tl.exp(-2 * tl.abs(u))
    quotient = tl.where(u > 0, 1 - small, small - 1) / (1 + small)
    # 1 - small would lose most of its bits near 0, where the Taylor series of tanh is accurate.
    square = u * u
    series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    tl.store(
        cells, tl.where(square < 0.0625, u + u * square * series, quotient) * cap, column < width
    )
