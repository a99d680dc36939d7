#pragma once

#include "kernels/cpu/token_rows.h"
#include "kernels/cpu/variant.h"

// The forward product with a quantised matrix, for which each token's inputs are rounded to int8.
namespace rollmesh::kernels::cpu {

// Describes a quantised matrix, or that of one `expert` if the weight stacks experts.
QuantizedMatrix view_quantized(const Parameter& weight, int64_t expert = 0);

// Rounds one token's inputs, for a product with `weight`.
void round_inputs(const SimdVariant& variant, const QuantizedMatrix& weight, const float* x,
                  int64_t blocks, QuantizedBlock* to);

// Computes y = addend + x * weight^T on torch's threads. `rounded` has room for all blocks of `x`.
void multiply_quantized(const SimdVariant& variant, const Parameter& weight, const TokenRows& x,
                        QuantizedBlock* rounded, MatrixView<const float> addend,
                        MatrixView<float> y);

}  // namespace rollmesh::kernels::cpu
