#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/integers.h"

// A list of ranges stands for the values of the first, then those of the second, and so on.
namespace rollmesh {

inline int64_t count_values(std::span<const Range> ranges) {
  int64_t count = 0;
  for (const Range& range : ranges) count += range.size;
  return count;
}

// `ranges` must have at least `count` values.
inline std::vector<Range> first_values(std::span<const Range> ranges, int64_t count) {
  std::vector<Range> first;
  for (auto range = ranges.begin(); count > 0; ++range)
    count -= first.emplace_back(Range{range->first, std::min(range->size, count)}).size;
  return first;
}

}  // namespace rollmesh
