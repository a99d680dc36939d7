#include "generate/stop_conditions.h"

#include <algorithm>

namespace rollmesh::generate {

std::vector<schema::TokenId> newest_turn(const schema::Sample& sample, int64_t limit) {
  const auto end = sample.mask.rbegin() + std::min(limit, std::ssize(sample.mask));
  const int64_t size = std::find(sample.mask.rbegin(), end, false) - sample.mask.rbegin();
  return {sample.tokens.end() - size, sample.tokens.end()};
}

std::vector<bool> find_stops(
    const std::vector<std::pair<const schema::Sample*, const SamplingParams*>>& samples,
    const Detokenizer& detokenize) {
  std::vector<bool> stops;
  std::vector<std::size_t> with_stop_strings;
  std::vector<std::vector<schema::TokenId>> tails;
  for (const auto& [sample, sampling] : samples) {
    if (!sampling->stops.empty()) {
      // Every token is at least one byte, so this many tokens cover the longest stop string. The
      // extra token preserves a leading space, which the detokenizer may strip.
      const int64_t window =
          1 + std::ssize(std::ranges::max(sampling->stops, {}, &std::string::size));
      with_stop_strings.push_back(stops.size());
      tails.push_back(newest_turn(*sample, window));
    }
    stops.push_back(std::ranges::count(sampling->end_ids, sample->tokens.back()) > 0);
  }
  if (tails.empty()) return stops;
  const std::vector<std::string> texts = detokenize(tails);
  for (std::size_t index = 0; index < with_stop_strings.size(); ++index) {
    const auto is_in_tail = [&](const std::string& stop) {
      return texts.at(index).find(stop) != std::string::npos;
    };
    if (std::ranges::any_of(samples[with_stop_strings[index]].second->stops, is_in_tail))
      stops[with_stop_strings[index]] = true;
  }
  return stops;
}

}  // namespace rollmesh::generate
