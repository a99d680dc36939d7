#pragma once

#include <ATen/core/Tensor.h>

#include "base/integers.h"

namespace rollmesh::model {

// A view of some of a tensor's rows. An undefined tensor stays undefined.
inline at::Tensor rows_of(const at::Tensor& tensor, Range rows) {
  return tensor.defined() ? tensor.narrow(0, rows.first, rows.size) : tensor;
}

inline at::Tensor columns_of(const at::Tensor& matrix, Range columns) {
  return matrix.narrow(1, columns.first, columns.size);
}

}  // namespace rollmesh::model
