#pragma once

#include <ATen/core/Tensor.h>

namespace rollmesh::kernels {

// Copies weights, and rounds them stochastically if `to` is bfloat16.
//
// Fine-tuning moves most weights by far less than a step of bfloat16, so rounding to nearest would
// undo the change. Here a value rounds away from zero with a probability equal to its share of the
// step, which keeps the change on average. The draw is a hash of the value's own bits, so the
// result is the same in every layout, on every device and after resuming. A value that bfloat16
// holds stays as it is.
void copy_weights(const at::Tensor& to, const at::Tensor& from);

}  // namespace rollmesh::kernels
