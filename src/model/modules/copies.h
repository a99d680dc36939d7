#pragma once

#include <ATen/ops/cat.h>

#include <vector>

#include "kernels/copy.h"
#include "kernels/kernels.h"

// These copies take their memory from the kernels. On a CPU, ATen's own results would come from
// malloc, on top of what the kernels' allocator keeps.
namespace rollmesh::model {

inline at::Tensor copy_as_float32(const kernels::Kernels& kernels, const at::Tensor& tensor) {
  return kernels.empty(tensor.sizes(), at::kFloat).copy_(tensor);
}

inline at::Tensor concatenate(const kernels::Kernels& kernels, const std::vector<at::Tensor>& parts,
                              int64_t dim) {
  std::vector<int64_t> shape = parts.front().sizes().vec();
  shape[dim] = 0;
  for (const at::Tensor& part : parts) shape[dim] += part.size(dim);
  at::Tensor whole = kernels.empty(shape, parts.front().scalar_type());
  return at::cat_out(whole, parts, dim);
}

inline at::Tensor select_rows(const kernels::Kernels& kernels, const at::Tensor& matrix,
                              const at::Tensor& indices) {
  at::Tensor selected = kernels.empty({indices.size(0), matrix.size(1)}, matrix.scalar_type());
  kernels::gather_rows(selected, matrix, indices);
  return selected;
}

}  // namespace rollmesh::model
