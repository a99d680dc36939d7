#pragma once

#include <span>

#include "kernels/cpu/variant.h"

namespace rollmesh::kernels::cpu {

// One input matrix of a GEMM, as it lies in memory. Its `depth` axis (K) is summed over, and its
// `outer` axis (M or N) remains in the output. One of the two axes is contiguous.
struct GemmOperand {
  const void* data;
  bool is_bfloat16;
  bool depth_is_contiguous;
  int64_t stride;  // in elements, of the axis that is not contiguous
  int64_t outer;   // the size of the outer axis
  // If this has codes, it takes the place of `data`, and its rows are the depth axis.
  QuantizedMatrix quantized = {};
};

// Describes a quantised weight as the operand of a GEMM that sums over its outputs.
inline GemmOperand summed_over_outputs(const QuantizedMatrix& weight, int64_t inputs) {
  return {nullptr, false, false, 0, inputs, weight};
}

// Upper bounds on one packed block of `b`, chosen so that the block stays in the cache.
struct GemmBlocking {
  int64_t depth;
  int64_t packed_floats;
};

// Cache blocking for the three GEMMs of a linear layer. Each depth block reads and writes the whole
// output, so deeper blocks save memory traffic. The weight gradient also needs blocks with many
// columns, because it transposes `dy` again for every block of columns. The sizes grow with the
// vector width since the L2 cache does: 512 KiB is usual with AVX2, and 1 MiB or more with AVX-512.
inline GemmBlocking forward_blocking(const SimdVariant& variant) {
  return {96 * variant.lanes, int64_t{72} * 1024};
}
inline GemmBlocking input_grad_blocking(const SimdVariant& variant) {
  return {64 * variant.lanes, 3 * variant.lanes * 1024};
}
inline GemmBlocking weight_grad_blocking(const SimdVariant& variant) {
  // AVX2's tiles read `b` slowly enough that the L3 cache keeps up.
  if (variant.lanes == 8) return {640, int64_t{384} * 1024};
  return {40 * variant.lanes, 12 * variant.lanes * 1024};
}

// Describes the GEMM out(i, j) = addend(i, j) + the sum over k of a(i, k) * b(j, k).
//
// `b` is packed into panels, one block at a time. `a` is broadcast one element at a time, and is
// read in place if its depth axis is contiguous. The forward pass therefore passes the weights as
// `a` and the activations as `b`, so the weights need no packed copy that each update would make
// stale.
//
// The split of the depth axis into blocks depends only on `depth` and `blocking`, unless it is
// given. Each block is summed in order of k, and the blocks' sums are added to the output in order.
// An output element thus has the same bits for any number of rows, columns or threads.
struct GemmArgs {
  GemmOperand a;
  GemmOperand b;
  int64_t depth;
  GemmBlocking blocking;
  bool bfloat16;  // whether both operands are rounded to bfloat16; the sums stay float32
  MatrixView<float> out;
  bool transposed = false;  // whether `out` is stored as [j, i]
  // Optional, and laid out like `out`. Unless `transposed`, it must be `out` itself.
  MatrixView<const float> addend = {};
  // Optional: the blocks of the depth axis, in order. None is longer than `blocking.depth`.
  std::span<const Range> depth_blocks = {};
};

// Runs the GEMM on torch's threads.
void gemm(const SimdVariant& variant, const GemmArgs& args);
// Gives the same bits without any other thread, for a caller that is one task of many.
void gemm_on_this_thread(const SimdVariant& variant, const GemmArgs& args);

}  // namespace rollmesh::kernels::cpu
