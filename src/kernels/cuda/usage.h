#pragma once

#include <map>
#include <string>

#include "kernels/kernels.h"

namespace rollmesh::kernels::cuda {

// The calls of one fast path since its start-up check.
struct PathUsage {
  int64_t fast = 0;
  int64_t plain = 0;    // that the reference served in its place
  std::string failure;  // why it was given up, if it was
};

using Usage = std::map<std::string, PathUsage>;  // by the path's name

// Empty unless they are the GPU's kernels.
Usage find_usage(const kernels::Kernels& kernels);

}  // namespace rollmesh::kernels::cuda
