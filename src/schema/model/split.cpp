#include "schema/model/split.h"

#include <algorithm>
#include <limits>
#include <set>

namespace rollmesh::schema {

Range SplitDim::units(Coordinate tp) const {
  if (rule_ == Rule::features) {
    // Matmuls are fastest on multiples of 64, so a large dimension is split in tiles of 64. The
    // resulting imbalance between ranks is then small.
    constexpr int64_t tile = 64;
    return split_evenly(count_, tp.size, tp.index, count_ >= 4 * tile * tp.size ? tile : 1);
  }
  const int64_t group = count_ / kv_heads_;  // units per KV head
  if (tp.size <= kv_heads_) {
    const Range own = split_evenly(kv_heads_, tp.size, tp.index);
    return {own.first * group, own.size * group};
  }
  // Several ranks hold each KV head, and they divide its query heads.
  const int64_t kv_head = tp.index * kv_heads_ / tp.size;
  if (rule_ == Rule::kv_heads) return {kv_head, 1};
  const Range ranks = split_evenly(tp.size, kv_heads_, kv_head);
  const Range own = split_evenly(group, ranks.size, tp.index - ranks.first);
  return {(kv_head * group) + own.first, own.size};
}

Range SplitDim::values(Coordinate tp) const {
  const Range own = units(tp);
  return {own.first * unit_size_, own.size * unit_size_};
}

int64_t SplitDim::max_tp() const {
  return rule_ == Rule::kv_heads ? std::numeric_limits<int64_t>::max() : count_;
}

bool SplitDim::is_copy(Coordinate tp) const {
  return is_replicated(tp.size) && tp.index > 0 && units({tp.index - 1, tp.size}) == units(tp);
}

std::vector<Range> SplitDim::reduction_chunks(Coordinate tp,
                                              const std::vector<int64_t>& tp_sizes) const {
  const Range own = values(tp);
  std::set<int64_t> cuts = {own.end()};
  for (const int64_t size : tp_sizes) {
    for (int64_t index = 0; index < size; ++index) cuts.insert(values({index, size}).first);
  }
  std::vector<Range> chunks;
  int64_t first = own.first;
  for (auto cut = cuts.upper_bound(first); first < own.end(); first = *cut++)
    chunks.push_back({first - own.first, *cut - first});
  return chunks;
}

Range find_ids(const std::vector<int64_t>& ids, Range vocabulary) {
  const auto first = std::ranges::lower_bound(ids, vocabulary.first);
  return {first - ids.begin(), std::ranges::lower_bound(ids, vocabulary.end()) - first};
}

}  // namespace rollmesh::schema
