#pragma once

#include <cstdint>

namespace rollmesh {

using std::int64_t;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

constexpr double real(int64_t count) { return static_cast<double>(count); }

struct Range {
  int64_t first = 0;
  int64_t size = 0;

  [[nodiscard]] constexpr int64_t end() const { return first + size; }
  bool operator==(const Range&) const = default;
};

// Its size is 0 if they share nothing.
constexpr Range intersect(Range a, Range b) {
  const int64_t first = a.first > b.first ? a.first : b.first;
  const int64_t end = a.end() < b.end() ? a.end() : b.end();
  return {first, end > first ? end - first : 0};
}

// Part `index` of `total` items cut into `parts` as evenly as whole `unit`s allow.
constexpr Range split_evenly(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const auto boundary = [&](int64_t part) {
    const int64_t items = ceil_div(ceil_div(total, unit) * part, parts) * unit;
    return items < total ? items : total;
  };
  return {boundary(index), boundary(index + 1) - boundary(index)};
}

}  // namespace rollmesh
