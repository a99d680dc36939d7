#include "kernels/settings.h"

namespace rollmesh::kernels {

int64_t Segment::length() const {
  int64_t total = 0;
  for (const Range& run : keys) total += run.size;
  return total;
}

}  // namespace rollmesh::kernels
