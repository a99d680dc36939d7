#include "kernels/options.h"

namespace rollmesh::kernels {

int64_t Segment::length() const {
  int64_t total = 0;
  for (const Range& run : keys) total += run.size;
  return total;
}

std::vector<int64_t> Segment::last_slots(int64_t count) const {
  std::vector<int64_t> slots(count);
  for (auto run = keys.rbegin(); count > 0; ++run) {
    for (int64_t slot = run->end(); slot > run->first && count > 0;) slots[--count] = --slot;
  }
  return slots;
}

}  // namespace rollmesh::kernels
