"""The softmax over the vocabulary: log-probabilities, entropies, their gradient, and sampling.

A row of logits is cut into blocks at fixed ids, so that a few rows can occupy the whole GPU.
`sum_blocks` reads the logits once, and the kernels that follow it combine the blocks' sums. An id's
weight is exp((logit - peak) * scale), where the scale is 1 / temperature.

The engine gives these kernels no hints about a row's alignment. Their loads are coalesced without
any, and so one binary serves every vocabulary and stride.
"""

import triton
import triton.language as tl

from rollmesh.kernels.reductions import fixed_sum

MASKED = tl.constexpr(-float("inf"))
# The columns of the float64 table of settings.
SCALE, TOP_K, TOP_P, UNIFORM = (tl.constexpr(column) for column in range(4))
SETTINGS = tl.constexpr(4)

_LOG2_E = tl.constexpr(1.4426950408889634)
# A masked id must not add 0 * infinity to an entropy, and exp(-200) is already 0 in float32.
_MIN_LOG_WEIGHT = tl.constexpr(-200.0)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, this spends no instructions on results below the smallest normal number."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def sum_vector(x: tl.tensor) -> tl.tensor:
    return tl.sum(fixed_sum(x[None, :]))


@triton.jit
def sum_blocks(
    logits: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    group_peaks: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    settings_stride: tl.tensor,
    peaks_stride: tl.tensor,
    block: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    """Writes a block's peak, total weight and sum of weight * log(weight) to [rows, blocks, 3].

    The weights are relative to the block's own peak. Unless `peaks_stride` is 0, it also writes the
    peak of each group, which is the block's ids that are equal modulo `groups`.
    """
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = index * block + tl.arange(0, block)
    x = tl.load(logits + row * stride + ids, ids < vocabulary, MASKED)
    scale = tl.load(settings + row * settings_stride + SCALE).to(tl.float32)
    peaks = tl.max(tl.reshape(x, (block // groups, groups)), axis=0)
    if peaks_stride != 0:
        tl.store(group_peaks + row * peaks_stride + index * groups + tl.arange(0, groups), peaks)
    peak = tl.max(peaks)
    logs = (x - tl.where(peak == MASKED, 0.0, peak)) * scale
    weights = exp(logs)
    own = sums + (row * tl.num_programs(1) + index) * 3
    tl.store(own, peak)
    tl.store(own + 1, sum_vector(weights))
    tl.store(own + 2, sum_vector(weights * tl.maximum(logs, _MIN_LOG_WEIGHT)))


@triton.jit
def combine_blocks(
    sums: tl.tensor, blocks: tl.tensor, scale: tl.tensor, max_blocks: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the peak of this program's row, and its blocks' two sums relative to that peak.

    The weights' sums include NaN if the row has a NaN or no finite peak.
    """
    index = tl.arange(0, max_blocks)
    own = sums + (tl.program_id(0).to(tl.int64) * blocks + index) * 3
    peaks = tl.load(own, index < blocks, MASKED)
    peak = tl.max(peaks)
    shifts = (peaks - peak) * scale
    totals = tl.load(own + 1, index < blocks, 0.0)
    logs = tl.load(own + 2, index < blocks, 0.0) + totals * tl.maximum(shifts, _MIN_LOG_WEIGHT)
    return peak, totals * exp(shifts), logs * exp(shifts)


@triton.jit
def _log_prob(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return (x - peak) * scale - log_total


@triton.jit
def score(
    logits: tl.tensor,
    sums: tl.tensor,
    ids: tl.tensor,
    log_probs: tl.tensor,
    entropies: tl.tensor,
    saved: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    max_blocks: tl.constexpr,
) -> None:
    """`saved` gets each row's peak and the logarithm of its total weight."""
    row = tl.program_id(0).to(tl.int64)
    peak, totals, logs = combine_blocks(sums, blocks, scale, max_blocks)
    total = sum_vector(totals)
    log_total = tl.log(total)
    x = tl.load(logits + row * stride + tl.load(ids + row))
    tl.store(log_probs + row, _log_prob(x, peak, scale, log_total))
    tl.store(entropies + row, log_total - sum_vector(logs) / total)
    tl.store(saved + 2 * row, peak)
    tl.store(saved + 2 * row + 1, log_total)


@triton.jit
def score_backward(
    log_prob_grads: tl.tensor,
    entropy_grads: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    entropies: tl.tensor,
    saved: tl.tensor,
    grads: tl.tensor,
    stride: tl.tensor,
    grads_stride: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    inverse_cap: tl.tensor,
    block: tl.constexpr,
) -> None:
    """`grads` may be `logits`. `inverse_cap` is 0 unless the logits were soft-capped."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    x = tl.load(logits + row * stride + column, column < vocabulary, MASKED)
    log_probs = _log_prob(x, tl.load(saved + 2 * row), scale, tl.load(saved + 2 * row + 1))
    chosen_grad = tl.load(log_prob_grads + row) * scale
    factor = chosen_grad
    if entropy_grads is not None:
        surplus = tl.maximum(log_probs, _MIN_LOG_WEIGHT) + tl.load(entropies + row)
        factor = chosen_grad + tl.load(entropy_grads + row) * scale * surplus
    is_chosen = column == tl.load(ids + row).to(tl.int32)
    grad = tl.where(is_chosen, chosen_grad, 0.0) - exp(log_probs) * factor
    tanh = tl.where(x == MASKED, 0.0, x * inverse_cap)
    grad *= 1 - tanh * tanh
    tl.store(grads + row * grads_stride + column, grad, column < vocabulary)


@triton.jit
def _invert_cdf(weights: tl.tensor, uniform: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index in whose share of the total `uniform` falls, and where in that share.

    The sums are in fixed point. They are therefore exact and never fall, so that a weight of 0 is
    never chosen. The largest weight must be at least 1, and their sum under 2^23.
    """
    units = (tl.where(weights > 0, weights, 0.0) * 2.0**40).to(tl.int64)
    ends = tl.cumsum(units)
    total = tl.max(ends)
    target = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    is_passed = ends <= target
    start = tl.max(tl.where(is_passed, ends, 0))
    end = tl.min(tl.where(is_passed, total, ends))
    fraction = (target - start).to(tl.float64) / tl.maximum(end - start, 1).to(tl.float64)
    return tl.sum(is_passed.to(tl.int32)), fraction


@triton.jit
def sample(
    logits: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    ids: tl.tensor,
    log_probs: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    block: tl.constexpr,
    max_blocks: tl.constexpr,
) -> None:
    """Samples a block, and then an id within it."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings += row * SETTINGS
    scale = tl.load(settings + SCALE).to(tl.float32)
    peak, totals, _ = combine_blocks(sums, tl.cdiv(vocabulary, block), scale, max_blocks)
    index, fraction = _invert_cdf(totals, tl.load(settings + UNIFORM))
    column = index * block + tl.arange(0, block)
    x = tl.load(logits + column, column < vocabulary, MASKED)
    offset, _ = _invert_cdf(exp((x - tl.max(x)) * scale), fraction)
    chosen = index * block + offset
    log_total = tl.log(sum_vector(totals))
    tl.store(ids + row, chosen)
    tl.store(log_probs + row, _log_prob(tl.load(logits + chosen), peak, scale, log_total))
