#include "train/prefix_index.h"

#include <algorithm>

#include "base/ranges.h"

namespace rollmesh::train {

void PrefixIndex::add(std::span<const schema::TokenId> tokens, const std::vector<Range>& slots) {
  if (std::ssize(tokens) >= min_tokens) slots_.try_emplace({tokens.begin(), tokens.end()}, slots);
}

std::vector<Range> PrefixIndex::find(std::span<const schema::TokenId> tokens) const {
  if (slots_.empty()) return {};
  const auto count_common = [&](const auto entry) {
    return std::ranges::mismatch(tokens, entry->first).in1 - tokens.begin();
  };
  // In lexicographic order, the longest match is one of the two neighbours of `tokens`.
  auto best = slots_.lower_bound({tokens.begin(), tokens.end()});
  if (best == slots_.end() ||
      (best != slots_.begin() && count_common(std::prev(best)) > count_common(best)))
    --best;
  const int64_t common = count_common(best);
  return common < min_tokens ? std::vector<Range>() : first_values(best->second, common);
}

}  // namespace rollmesh::train
