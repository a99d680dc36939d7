#include "kernels/cpu/attention_tasks.h"

#include <algorithm>

namespace rollmesh::kernels::cpu::attention {
namespace {

constexpr int64_t max_task_queries = 128;
// This many keys of one head stay in the L1 cache while all the tiles of a matmul read them.
constexpr int64_t max_run_keys = 64;

// Returns the first segment together with its siblings, at most `limit` in all. Siblings are
// consecutive segments that have one query each and start with the same run of slots.
std::span<const Segment> find_siblings(std::span<const Segment> segments, int64_t limit) {
  const auto is_sibling = [&](const Segment& segment) {
    return segment.queries.size == 1 && segment.keys.front() == segments.front().keys.front();
  };
  const auto candidates = segments.first(std::min(limit, std::ssize(segments)));
  const int64_t count = std::ranges::find_if_not(candidates, is_sibling) - candidates.begin();
  return segments.first(std::max<int64_t>(1, count));
}

}  // namespace

std::vector<AttentionTask> make_tasks(std::span<const Segment> segments, int64_t kv_heads,
                                      int64_t max_siblings) {
  std::vector<AttentionTask> tasks;
  // Tasks are ordered by head first, so that the samples of one prompt run close together and find
  // the prompt's keys in the CPU cache.
  for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (std::span<const Segment> rest = segments; !rest.empty();) {
      const std::span<const Segment> siblings = find_siblings(rest, max_siblings);
      rest = rest.subspan(siblings.size());
      const int64_t position = siblings.front().first_position();
      const int64_t first = siblings.front().queries.first;
      const int64_t count = siblings.back().queries.end() - first;
      // Siblings have one query each, which sees all its keys in any case.
      const bool sees_ahead = siblings.size() == 1 && siblings.front().is_bidirectional;
      const int64_t visible_end = sees_ahead ? position + count : 0;
      for (int64_t done = 0; done < count; done += max_task_queries) {
        const Range rows = {first + done, std::min(max_task_queries, count - done)};
        tasks.push_back({siblings, kv_head, rows, position + done, visible_end});
      }
    }
  }
  return tasks;
}

int64_t shared_prefix_length(std::span<const Segment> segments) {
  const std::vector<Range>& keys = segments.front().keys;
  auto end = keys.end();
  for (const Segment& segment : segments.subspan(1)) {
    end = std::mismatch(keys.begin(), end, segment.keys.begin(), segment.keys.end()).first;
  }
  int64_t count = 0;
  for (auto run = keys.begin(); run != end; ++run) count += run->size;
  return count;
}

Range AttentionTask::visible_positions(Range positions, int64_t window) const {
  const int64_t first = window > 0 ? std::max<int64_t>(0, positions.first - window + 1) : 0;
  return {first, std::max(positions.end(), visible_end) - first};
}

void append_key_runs(const Segment& segment, Range positions, Range columns,
                     std::vector<KeyRun>& runs) {
  int64_t start = 0;
  for (const Range& slots : segment.keys) {
    const int64_t end = std::min(start + slots.size, positions.end());
    for (int64_t at = std::max(start, positions.first); at < end; at += max_run_keys) {
      runs.push_back({{slots.first + at - start, std::min(max_run_keys, end - at)}, at, columns});
    }
    start += slots.size;
  }
}

}  // namespace rollmesh::kernels::cpu::attention
