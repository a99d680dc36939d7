#pragma once

#include "kernels/cpu/gemm.h"
#include "kernels/operands.h"

namespace rollmesh::kernels::cpu {

// A row-major matrix of floats or of bfloat16 values.
struct DenseMatrix {
  const void* data = nullptr;
  bool is_bfloat16 = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  // Views a matrix, or the one at `index` of a stack of matrices.
  static DenseMatrix of(const Tensor& tensor, int64_t index = 0) {
    TORCH_CHECK(tensor.size(-1) == 1 || tensor.stride(-1) == 1, "rows must be contiguous");
    return {static_cast<const std::byte*>(tensor.const_data_ptr()) +
                (index * tensor.stride(0) * tensor.element_size()),
            tensor.scalar_type() == at::kBFloat16, tensor.size(-2), tensor.size(-1),
            tensor.stride(-2)};
  }

  [[nodiscard]] DenseMatrix narrow(Range kept) const {
    const int64_t bytes = kept.first * stride * (is_bfloat16 ? 2 : 4);
    return {static_cast<const std::byte*>(data) + bytes, is_bfloat16, kept.size, columns, stride};
  }
  // The matrix as a GEMM operand whose depth axis is along each row, or down each column.
  [[nodiscard]] GemmOperand by_rows() const { return {data, is_bfloat16, true, stride, rows}; }
  [[nodiscard]] GemmOperand by_columns() const {
    return {data, is_bfloat16, false, stride, columns};
  }
};

// Describes a linear layer's forward product, out = addend + x * weight^T.
inline GemmArgs forward_product(const SimdVariant& variant, const DenseMatrix& x,
                                const DenseMatrix& weight, MatrixView<const float> addend,
                                MatrixView<float> out) {
  return {.a = weight.by_rows(),
          .b = x.by_rows(),
          .depth = weight.columns,
          .blocking = forward_blocking(variant),
          .bfloat16 = weight.is_bfloat16,
          .out = out,
          .transposed = true,
          .addend = addend};
}

}  // namespace rollmesh::kernels::cpu
