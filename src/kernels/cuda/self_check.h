#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// Throws std::runtime_error if any tensor of `found` differs from its counterpart in `expected` by
// more than `tolerance` times that counterpart's largest magnitude.
void require_close(const std::vector<Tensor>& found, const std::vector<Tensor>& expected,
                   double tolerance);

}  // namespace rollmesh::kernels::cuda
