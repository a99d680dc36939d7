#include "generate/grammar_matchers.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "generate/stop_conditions.h"

namespace rollmesh::generate {

std::vector<std::span<const int32_t>> GrammarMatchers::find_allowed(
    const std::vector<Query>& queries) {
  if (queries.empty()) return {};
  if (!advance_) advance_ = open_(vocabulary_);
  std::vector<MatcherStep> steps;
  for (const auto& [key, sample, sampling] : queries) {
    const auto [entry, is_new] = matchers_.try_emplace(key, Matcher{next_number_++});
    const int64_t length = std::ssize(sample->tokens);
    MatcherStep& step = steps.emplace_back(
        entry->second.number,
        newest_turn(*sample, length - std::exchange(entry->second.length, length)));
    if (!is_new) continue;
    step.grammar = sampling->grammar;
    step.end_ids = sampling->end_ids;
  }
  const int64_t words = kernels::bitmap_words(vocabulary_);
  bitmaps_ = at::empty({std::ssize(steps), words}, at::kInt);
  const std::vector<bool> failures = advance_(std::exchange(released_, {}), steps, bitmaps_);
  std::vector<std::span<const int32_t>> allowed;
  for (int64_t row = 0; row < std::ssize(queries); ++row) {
    matchers_.at(queries[row].key).has_failed = failures.at(row);
    allowed.emplace_back(bitmaps_.const_data_ptr<int32_t>() + (row * words), words);
  }
  return allowed;
}

bool GrammarMatchers::has_failed(Key key) const {
  const auto found = matchers_.find(key);
  return found != matchers_.end() && found->second.has_failed;
}

void GrammarMatchers::release(Key key) {
  if (const auto entry = matchers_.extract(key)) released_.push_back(entry.mapped().number);
}

}  // namespace rollmesh::generate
