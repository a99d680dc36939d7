#pragma once

#include "kernels/cpu/variant.h"

namespace rollmesh::kernels::cpu {

// A factor of a matrix product, as it lies in memory. Its axes are `outer`, which is kept, and
// `depth`, which is summed over. One of them is contiguous.
struct Factor {
  const void* data;
  bool is_bfloat16;
  bool depth_is_contiguous;
  int64_t stride;  // of the other axis
  int64_t outer;
};

// The most that a packed block of `b` spans and holds. It should stay in the L2 cache.
struct Blocking {
  int64_t depth;
  int64_t packed_floats;
};

// out(i, j) = the sum over k of a(i, k) * b(j, k)
//
// `b` is packed into panels a block at a time. `a` is read a value at a time, from where it lies
// if its depth is contiguous. So a forward pass takes the weights as `a` and packs the tokens:
// weights need no second, packed copy that goes stale with each update.
//
// The depth is cut into blocks by `depth` and `blocking` alone. A block is summed in order,
// and the blocks' sums are added to the output in order.
struct Gemm {
  Factor a;
  Factor b;
  int64_t depth;
  Blocking blocking;
  bool bfloat16;  // round both factors
  Rows<float> out;
  bool transposed = false;  // `out` has a row per j
  // What the sums are added to, laid out as `out`. Unless transposed, it can only be `out` itself.
  Rows<const float> addend = {};
};

void gemm(const Variant& variant, const Gemm& problem);

}  // namespace rollmesh::kernels::cpu
