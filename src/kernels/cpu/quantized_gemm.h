#pragma once

#include "kernels/cpu/variant.h"

// Splits a quantised product of any number of tokens into calls of the SIMD variant.
namespace rollmesh::kernels::cpu {

// Runs the product on torch's threads. It uses VNNI if it can.
void quantized_gemm(const SimdVariant& variant, const QuantizedMatmulArgs& args);
// Gives the same bits without any other thread, for a caller that is one task of many.
void quantized_gemm_on_this_thread(const SimdVariant& variant, const QuantizedMatmulArgs& args);

}  // namespace rollmesh::kernels::cpu
