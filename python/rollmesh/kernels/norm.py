"""RMSNorm and LayerNorm. A program takes whole rows, a block of columns at a time."""

import triton
import triton.language as tl

from rollmesh.kernels.overlap import wait_for_inputs
from rollmesh.kernels.reductions import fixed_sum


@triton.jit
def _load(row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + column, column < width, 0.0).to(tl.float32)


@triton.jit
def _find_moments(
    x: tl.tensor, width: tl.tensor, epsilon: tl.tensor, centered: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a row's mean, or 0 for RMSNorm, and the reciprocal of its standard deviation."""
    mean = tl.zeros((1,), tl.float32)
    if centered:
        total = tl.zeros((block,), tl.float32)
        for first in range(0, width, block):
            total += _load(x, first + tl.arange(0, block), width)
        mean = fixed_sum(total[None, :]) / width
    squares = tl.zeros((block,), tl.float32)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        deviation = tl.where(column < width, _load(x, column, width) - mean, 0.0)
        squares += deviation * deviation
    return mean, tl.rsqrt(fixed_sum(squares[None, :]) / width + epsilon)


@triton.jit
def _normalize_row(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    centered: tl.constexpr,
    block: tl.constexpr,
) -> None:
    mean, scale = _find_moments(x, width, epsilon, centered, block)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        values = (_load(x, column, width) - mean) * scale
        values *= _load(weight, column, width) + weight_offset
        if bias is not None:
            values += _load(bias, column, width)
        if residual is not None:
            values += _load(residual, column, width)
        tl.store(y + column, values, column < width)


@triton.jit
def norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    centered: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    wait_for_inputs(overlaps)
    row = tl.program_id(0).to(tl.int64) * width
    _normalize_row(
        x + row, weight, bias, None, y + row, width, epsilon, weight_offset, centered, block
    )


@triton.jit
def add_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    next_weight: tl.tensor,
    next_bias: tl.tensor,
    next_y: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    next_epsilon: tl.tensor,
    next_offset: tl.tensor,
    centered: tl.constexpr,
    next_centered: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Computes y = residual + norm(x), and then next_y = next_norm(y) if `next_y` is given."""
    wait_for_inputs(overlaps)
    row = tl.program_id(0).to(tl.int64) * width
    y += row
    _normalize_row(
        x + row, weight, bias, residual + row, y, width, epsilon, weight_offset, centered, block
    )
    if next_y is not None:
        tl.debug_barrier()  # a thread may read values of y that another thread wrote
        next_y += row
        _normalize_row(
            y,
            next_weight,
            next_bias,
            None,
            next_y,
            width,
            next_epsilon,
            next_offset,
            next_centered,
            block,
        )


@triton.jit
def norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    dx: tl.tensor,
    weight_grads: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    centered: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program sums its rows' gradients of the weight in its own row of `weight_grads`."""
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64) * width
        mean, scale = _find_moments(x + row, width, epsilon, centered, block)
        grads = tl.zeros((block,), tl.float32)
        products = tl.zeros((block,), tl.float32)
        for first in range(0, width, block):
            column = first + tl.arange(0, block)
            grad = _load(dy + row, column, width) * (_load(weight, column, width) + weight_offset)
            grads += grad
            products += grad * (_load(x + row, column, width) - mean)
        projection = tl.sum(products) * scale / width
        mean_grad = tl.sum(grads) / width if centered else 0.0

        for first in range(0, width, block):
            column = first + tl.arange(0, block)
            normed = (_load(x + row, column, width) - mean) * scale
            output_grad = _load(dy + row, column, width)
            grad = output_grad * (_load(weight, column, width) + weight_offset)
            grad = (grad - mean_grad - normed * projection) * scale
            if residual_grad is not None:
                grad += _load(residual_grad + row, column, width)
            tl.store(dx + row + column, grad, column < width)
            if weight_grads is not None:
                own = weight_grads + tl.program_id(0) * width + column
                earlier = tl.load(own, (column < width) & (index != tl.program_id(0)), 0.0)
                tl.store(own, earlier + output_grad * normed, column < width)
        tl.debug_barrier()  # the next row reads the sums that this one wrote
