#include "generate/sampling_params.h"

#include <algorithm>
#include <map>

#include "base/random.h"

namespace rollmesh::generate {
namespace {

model::TokenValues bias_of(const SamplingParams& sampling, const schema::Sample& sample) {
  if (sampling.presence_penalty == 0 && sampling.frequency_penalty == 0) return sampling.bias;
  std::map<int64_t, float> bias;
  for (const schema::TokenId token : sample.tokens) {
    bias.try_emplace(token, -sampling.presence_penalty).first->second -= sampling.frequency_penalty;
  }
  for (const auto& [id, value] : sampling.bias) bias[id] += value;
  return {bias.begin(), bias.end()};
}

}  // namespace

model::SampleRequest make_sample_request(const SamplingParams& sampling, const schema::Group& group,
                                         int64_t sample, int64_t row) {
  const int64_t position = std::ssize(group.samples[sample].tokens);
  return {.row = row,
          .uniform = uniform({sampling.seed, group.step, group.prompt.row, sample, position}),
          .distribution = &sampling.distribution,
          .bias = bias_of(sampling, group.samples[sample]),
          .alternatives = sampling.alternatives};
}

std::vector<schema::TokenId> newest_turn(const schema::Sample& sample, int64_t limit) {
  const auto end = sample.mask.rbegin() + std::min(limit, std::ssize(sample.mask));
  const int64_t size = std::find(sample.mask.rbegin(), end, false) - sample.mask.rbegin();
  return {sample.tokens.end() - size, sample.tokens.end()};
}

std::vector<bool> find_stops(
    const std::vector<std::pair<const schema::Sample*, const SamplingParams*>>& samples,
    const Detokenizer& decode) {
  std::vector<bool> stops;
  std::vector<std::size_t> asked;
  std::vector<std::vector<schema::TokenId>> tails;
  for (const auto& [sample, sampling] : samples) {
    if (!sampling->stops.empty()) {
      // A token is at least a byte. One more keeps a leading space, which decoding may strip.
      const int64_t window =
          1 + std::ssize(std::ranges::max(sampling->stops, {}, &std::string::size));
      asked.push_back(stops.size());
      tails.push_back(newest_turn(*sample, window));
    }
    stops.push_back(std::ranges::count(sampling->end_ids, sample->tokens.back()) > 0);
  }
  if (tails.empty()) return stops;
  const std::vector<std::string> texts = decode(tails);
  for (std::size_t index = 0; index < asked.size(); ++index) {
    const auto is_there = [&](const std::string& stop) {
      return texts.at(index).find(stop) != std::string::npos;
    };
    if (std::ranges::any_of(samples[asked[index]].second->stops, is_there))
      stops[asked[index]] = true;
  }
  return stops;
}

}  // namespace rollmesh::generate
