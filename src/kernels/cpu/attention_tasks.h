#pragma once

#include <span>
#include <vector>

#include "kernels/options.h"

// Cuts attention into tasks, and finds the keys that each one reads.
namespace rollmesh::kernels::cpu::attention {

// Some of a segment's queries, for the heads that share one KV head. Or the single queries of
// several segments that continue one prompt, whose keys they then read together.
struct Task {
  std::span<const Segment> segments;
  int64_t kv_head;
  Range rows;
  int64_t first_position;  // of the first row

  [[nodiscard]] int64_t position(int64_t row) const {
    return segments.size() == 1 ? first_position + row : segments[row].first_position();
  }
};

std::vector<Task> cut_into_tasks(std::span<const Segment> segments, int64_t kv_heads,
                                 int64_t most_siblings);

// How many positions, from the first, are in the same slots for all of the segments.
int64_t shared_positions(std::span<const Segment> segments);

// The positions that the queries at `positions` see between them.
Range visible(Range positions, int64_t window);

// Neighbouring slots, their first position, and the columns that read them.
struct Run {
  Range slots;
  int64_t position;
  Range columns;
};

void add_runs(const Segment& segment, Range positions, Range columns, std::vector<Run>& runs);

}  // namespace rollmesh::kernels::cpu::attention
