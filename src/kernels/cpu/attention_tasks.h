#pragma once

#include <span>
#include <vector>

#include "kernels/options.h"

// Splits attention into tasks for the threads, and finds the KV cache slots that each task reads.
namespace rollmesh::kernels::cpu::attention {

// A thread computes the scores of this many (query, head) pairs at a time, which is a whole number
// of matmul tiles for every SIMD variant.
inline constexpr int64_t panel_columns = 48;

// One thread's unit of work, for the query heads that share one KV head. A task is either some
// consecutive queries of one segment, or one query from each of several sibling segments. Siblings
// are decoding sequences with a common prompt, whose keys the task reads once for all of them.
struct AttentionTask {
  std::span<const Segment> segments;
  int64_t kv_head;
  Range rows;              // the queries' rows in the batch
  int64_t first_position;  // the first query's position in its sequence
  int64_t visible_end;     // every query also sees the later keys before this position

  // The positions of the keys that at least one of the queries at `positions` attends to.
  [[nodiscard]] Range visible_positions(Range positions, int64_t window) const;
  // The position in its sequence of a query, where `row` counts from the task's first query.
  [[nodiscard]] int64_t position(int64_t row) const {
    return segments.size() == 1 ? first_position + row : segments[row].first_position();
  }
};

// Covers every query and KV head with tasks, each of which joins at most `max_siblings` segments.
std::vector<AttentionTask> make_tasks(std::span<const Segment> segments, int64_t kv_heads,
                                      int64_t max_siblings);

// The length of the segments' common prefix: the leading runs of slots that all of them share.
int64_t shared_prefix_length(std::span<const Segment> segments);

// Consecutive KV cache slots of one sequence.
struct KeyRun {
  Range slots;
  int64_t position;  // the position in the sequence of the first slot's token
  Range columns;     // the columns (queries) of the score matrix that read these slots
};

// Appends the runs that hold the segment's `positions`, in order of position. Each run is short
// enough to stay in the L1 cache.
void append_key_runs(const Segment& segment, Range positions, Range columns,
                     std::vector<KeyRun>& runs);

}  // namespace rollmesh::kernels::cpu::attention
