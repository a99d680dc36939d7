#include "kernels/cpu/quantized_linear.h"

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/quantized_gemm.h"

namespace rollmesh::kernels::cpu {

QuantizedMatrix view_quantized(const Parameter& weight, int64_t expert) {
  const Tensor& codes = weight.value;
  const Tensor& scales = weight.scales;
  return {{static_cast<const std::uint8_t*>(codes.const_data_ptr()) + (expert * codes.stride(0)),
           codes.stride(-2)},
          {static_cast<const Float16*>(scales.const_data_ptr()) + (expert * scales.stride(0)),
           scales.stride(-2)},
          weight.quantization() == Quantization::int4};
}

void round_inputs(const SimdVariant& variant, const QuantizedMatrix& weight, const float* x,
                  int64_t blocks, QuantizedBlock* to) {
  variant.quantize_int8(x, blocks, weight.is_int4 ? int4_offset : 128, to);
}

void multiply_quantized(const SimdVariant& variant, const Parameter& weight, const TokenRows& x,
                        QuantizedBlock* rounded, MatrixView<const float> addend,
                        MatrixView<float> y) {
  if (x.count() == 0) return;
  const QuantizedMatrix matrix = view_quantized(weight);
  const int64_t blocks = x.size() / block_values;
  parallel_for_blocks(x.count(), x.rows_per_task(), [&](Range tokens) {
    for (int64_t token = tokens.first; token < tokens.end(); ++token)
      round_inputs(variant, matrix, x[token], blocks, rounded + (token * blocks));
  });
  quantized_gemm(variant,
                 {matrix, {0, weight.value.size(0)}, {rounded, blocks}, x.count(), addend, y});
}

}  // namespace rollmesh::kernels::cpu
