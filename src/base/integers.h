#pragma once

#include <cstdint>

namespace rollmesh {

using std::int64_t;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Converts a count to double, as a short form of static_cast for formulas.
constexpr double real(int64_t count) { return static_cast<double>(count); }

// The half-open interval [first, first + size).
struct Range {
  int64_t first = 0;
  int64_t size = 0;

  [[nodiscard]] constexpr int64_t end() const { return first + size; }
  bool operator==(const Range&) const = default;
};

// Returns the overlap of two ranges, which has size 0 if they are disjoint.
constexpr Range intersect(Range a, Range b) {
  const int64_t first = a.first > b.first ? a.first : b.first;
  const int64_t end = a.end() < b.end() ? a.end() : b.end();
  return {first, end > first ? end - first : 0};
}

// Splits `total` items into `parts` consecutive ranges, as evenly as possible, and returns range
// number `index`. Each boundary is a multiple of `unit` or is `total`, so a range may be empty.
constexpr Range split_evenly(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const auto boundary = [&](int64_t part) {
    const int64_t items = ceil_div(ceil_div(total, unit) * part, parts) * unit;
    return items < total ? items : total;
  };
  return {boundary(index), boundary(index + 1) - boundary(index)};
}

}  // namespace rollmesh
