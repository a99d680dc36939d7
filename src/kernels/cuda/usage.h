#pragma once

#include <map>
#include <string>

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// How often one fast path has been used since the self-check at start-up.
struct FastPathUsage {
  int64_t fast = 0;     // calls that took the fast path
  int64_t plain = 0;    // calls that fell back to the reference
  std::string failure;  // why the path was disabled; empty if it is enabled
};

using FastPathUsages = std::map<std::string, FastPathUsage>;  // by the path's name

// The usage of each fast path, or an empty map if `kernels` are not the CUDA kernels.
FastPathUsages fast_path_usages(const kernels::Kernels& kernels);

}  // namespace rollmesh::kernels::cuda
