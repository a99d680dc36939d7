#pragma once

#include <functional>
#include <string>

#include "model/heads/sampler.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// Returns the text of each list of tokens, including special tokens.
using Detokenizer =
    std::function<std::vector<std::string>(const std::vector<std::vector<schema::TokenId>>&)>;

// How the completions of a prompt are sampled, and when they stop.
struct SamplingParams {
  int64_t seed = 0;
  int64_t samples = 1;  // the number of completions per prompt
  int64_t max_new_tokens = 1;
  model::Distribution distribution;
  std::vector<schema::TokenId> end_ids;  // the tokens that end a sample, such as EOS
  std::vector<std::string> stops;        // the strings that end a sample
  bool has_turns = false;  // multi-turn: a sample that stops gets a reply, and may continue

  // Only served requests may set the fields below, because the trainer does not apply them when it
  // recomputes log-probabilities.
  model::TokenValues bias = {};  // added to the logits
  float presence_penalty = 0;    // subtracted from the logit of each id that is in the sample
  float frequency_penalty = 0;   // subtracted once for each occurrence of the id in the sample
  std::optional<int64_t> top_logprobs = {};  // how many likeliest tokens to return at each step
};

// Returns the request to sample the next token of `group.samples[sample]` from batch row `row`. Its
// random number depends only on the seed, the step, the prompt's row in the data, the sample's
// index and the token's position, so batching does not affect it.
model::SampleRequest make_sample_request(const SamplingParams& sampling, const schema::Group& group,
                                         int64_t sample, int64_t row);

}  // namespace rollmesh::generate
