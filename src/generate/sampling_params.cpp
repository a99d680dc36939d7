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

std::vector<int64_t> list_repeated(const SamplingParams& sampling, const schema::Prompt& prompt,
                                   const schema::Sample& sample) {
  if (sampling.repetition_penalty == 1) return {};
  std::vector<bool> is_listed;
  std::vector<int64_t> ids;
  for (const std::vector<schema::TokenId>* tokens : {&prompt.tokens, &sample.tokens}) {
    for (const int64_t id : *tokens) {
      if (id >= std::ssize(is_listed)) is_listed.resize(id + 1);
      if (!is_listed[id]) ids.push_back(id);
      is_listed[id] = true;
    }
  }
  return ids;
}

}  // namespace

model::SampleRequest make_sample_request(const SamplingParams& sampling, const schema::Group& group,
                                         int64_t sample, int64_t row) {
  const int64_t position = std::ssize(group.samples[sample].tokens);
  return {.row = row,
          .uniform = uniform({sampling.seed, group.step, group.prompt.row, sample, position}),
          .distribution = &sampling.distribution,
          .bias = logit_bias(sampling, group.samples[sample]),
          .top_logprobs = sampling.top_logprobs,
          .repeated = list_repeated(sampling, group.prompt, group.samples[sample]),
          .repetition_penalty = sampling.repetition_penalty};
}

model::SampleRequest make_score_request(const SamplingParams& sampling, schema::TokenId id,
                                        int64_t row) {
  static const model::Distribution greedy = {.temperature = 0};
  return {.row = row,
          .uniform = 0,
          .distribution = &greedy,
          .top_logprobs = sampling.top_logprobs.value_or(0),
          .given_id = id};
}

}  // namespace rollmesh::generate
