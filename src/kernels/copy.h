#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// Copies a matrix to a destination that will not be read soon. On x86 the stores bypass the CPU
// cache, so the destination is not loaded before it is overwritten. Shapes and dtypes must match.
void copy_non_temporal(const Tensor& to, const Tensor& from);

// Copies row `indices[i]` of `from` to row i of `to`. Unlike `index_select`, it uses all threads
// within `Kernels::with_thread_team` too.
void gather_rows(Tensor to, const Tensor& from, const Tensor& indices);

}  // namespace rollmesh::kernels
