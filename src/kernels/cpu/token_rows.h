#pragma once

#include <algorithm>

#include "kernels/cpu/parallel.h"
#include "kernels/kernels.h"

namespace rollmesh::kernels::cpu {

// Raw pointers to the rows of a float32 tensor [tokens, size] or [tokens, heads, size], where a row
// is `size` contiguous floats. The tensor may be a strided view. For an undefined tensor, every row
// is null.
class TokenRows {
 public:
  explicit TokenRows(const Tensor& tensor) {
    if (!tensor.defined()) return;
    TORCH_CHECK(tensor.size(-1) == 1 || tensor.stride(-1) == 1, "rows must be contiguous");
    data_ = tensor.data_ptr<float>();
    size_ = tensor.size(-1);
    heads_ = tensor.dim() == 3 ? tensor.size(1) : 1;
    count_ = tensor.size(0) * heads_;
    token_stride_ = tensor.stride(0);
    head_stride_ = tensor.stride(1);
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t size() const { return size_; }
  // The number of rows that is enough work to be worth waking a thread for.
  [[nodiscard]] int64_t rows_per_task() const { return std::max<int64_t>(1, 8192 / size_); }

  // The row at these indices of the first two dimensions.
  [[nodiscard]] float* at(int64_t outer, int64_t inner) const {
    return data_ + (outer * token_stride_) + (inner * head_stride_);
  }
  float* operator[](int64_t row) const { return at(row / heads_, row % heads_); }

 private:
  float* data_ = nullptr;
  int64_t size_ = 0;
  int64_t heads_ = 1;
  int64_t count_ = 0;
  int64_t token_stride_ = 0;
  int64_t head_stride_ = 0;
};

inline float* optional_floats(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

inline void add_to(float* sums, const float* values, int64_t size) {
  for (int64_t at = 0; at < size; ++at) sums[at] += values[at];
}

template <class Body>
void for_each_row(const TokenRows& rows, const Body& body) {
  parallel_for_blocks(rows.count(), rows.rows_per_task(), [&](Range block) {
    for (int64_t row = block.first; row < block.end(); ++row) body(row);
  });
}

// Adds every row to the vector `sums`, unless `sums` is undefined. The threads split the columns,
// so each column is summed in row order.
inline void sum_rows_into(const TokenRows& rows, const Tensor& sums) {
  float* const first = optional_floats(sums);
  if (first == nullptr) return;
  parallel_for_blocks(rows.size(), 256, [&](Range columns) {
    for (int64_t row = 0; row < rows.count(); ++row) {
      add_to(first + columns.first, rows[row] + columns.first, columns.size);
    }
  });
}

}  // namespace rollmesh::kernels::cpu
