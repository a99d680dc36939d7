#include "kernels/options.h"

#include "base/ranges.h"

namespace rollmesh::kernels {

int64_t Segment::length() const { return count_values(keys); }

std::vector<int64_t> Segment::last_slots(int64_t count) const {
  std::vector<int64_t> slots(count);
  for (auto run = keys.rbegin(); count > 0; ++run) {
    for (int64_t slot = run->end(); slot > run->first && count > 0;) slots[--count] = --slot;
  }
  return slots;
}

}  // namespace rollmesh::kernels
