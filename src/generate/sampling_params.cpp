#include "generate/sampling_params.h"

#include <map>

#include "base/random.h"

namespace rollmesh::generate {
namespace {

// The logit bias for a sample's next token, including the presence and frequency penalties.
model::TokenValues logit_bias(const SamplingParams& sampling, const schema::Sample& sample) {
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
          .bias = logit_bias(sampling, group.samples[sample]),
          .top_logprobs = sampling.top_logprobs};
}

}  // namespace rollmesh::generate
