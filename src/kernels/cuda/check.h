#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// Throws if one is off by more than that share of its largest expected value.
void compare(const std::vector<Tensor>& found, const std::vector<Tensor>& expected,
             double tolerance);

}  // namespace rollmesh::kernels::cuda
