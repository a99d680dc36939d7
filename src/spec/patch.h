#pragma once

#include <vector>

#include "base/integers.h"

namespace rollmesh::spec {

// A rectangle of a weight. A vector has one column.
struct Box {
  Range rows;
  Range columns;

  [[nodiscard]] int64_t size() const { return rows.size * columns.size; }
  bool operator==(const Box&) const = default;
};

inline Box overlap(const Box& a, const Box& b) {
  return {overlap(a.rows, b.rows), overlap(a.columns, b.columns)};
}

// A rectangle of a weight, and where it lies in one of a worker's flat tensors. Loading, saving and
// resharding all copy patches.
struct Patch {
  int64_t weight = 0;  // an index into `list_weights`
  Box box;
  int64_t tensor = 0;
  int64_t offset = 0;    // of its first value
  int64_t stride = 0;    // from row to row
  bool is_copy = false;  // an earlier worker of its stage holds these values too

  // A part of it.
  [[nodiscard]] Patch cut(const Box& inner) const {
    Patch part = *this;
    part.box = inner;
    part.offset +=
        ((inner.rows.first - box.rows.first) * stride) + inner.columns.first - box.columns.first;
    return part;
  }
};

using Patches = std::vector<Patch>;

}  // namespace rollmesh::spec
