#pragma once

#include <ATen/core/Tensor.h>

namespace rollmesh::kernels {

// Copies weights, with stochastic rounding if `to` is bfloat16.
//
// Fine-tuning moves most weights by far less than the gap between two bfloat16 values, so rounding
// to nearest would undo the update. Here a value that lies a fraction f of the way across its gap
// is rounded away from zero with probability f, which preserves the update on average. The random
// number is a hash of the value's own bits, so the result is the same in every parallel layout, on
// every device and after resuming. A value that bfloat16 represents exactly is unchanged.
void copy_weights(const at::Tensor& to, const at::Tensor& from);

}  // namespace rollmesh::kernels
