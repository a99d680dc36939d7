#pragma once

#include <vector>

#include "base/integers.h"

namespace rollmesh::schema {

// A rectangle of a weight. A vector has one column.
struct Rect {
  Range rows;
  Range columns;

  [[nodiscard]] int64_t size() const { return rows.size * columns.size; }
  bool operator==(const Rect&) const = default;
};

inline Rect intersect(const Rect& a, const Rect& b) {
  return {intersect(a.rows, b.rows), intersect(a.columns, b.columns)};
}

// A rectangle of a weight, and where it lies in one of a worker's flat tensors. Loading, saving and
// resharding all copy these slices.
struct ParamSlice {
  int64_t param = 0;  // an index into `list_params`
  Rect rect;
  int64_t tensor = 0;    // an index into the worker's flat tensors
  int64_t offset = 0;    // of the rectangle's first value in that tensor
  int64_t stride = 0;    // from one row to the next
  bool is_copy = false;  // a lower rank holds these values too

  // The slice of a smaller rectangle, which must lie within `rect`.
  [[nodiscard]] ParamSlice narrow(const Rect& inner) const {
    ParamSlice part = *this;
    part.rect = inner;
    part.offset +=
        ((inner.rows.first - rect.rows.first) * stride) + inner.columns.first - rect.columns.first;
    return part;
  }
};

using ParamSlices = std::vector<ParamSlice>;

}  // namespace rollmesh::schema
