#pragma once

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// Copies a matrix that will not be read soon. On x86 it writes past the cache, which saves reading
// what it overwrites.
void copy_non_temporal(const Tensor& to, const Tensor& from);

}  // namespace rollmesh::kernels
