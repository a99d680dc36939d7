#pragma once

#include <string>

#include "model/heads/sampler.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// How the completions of a prompt are sampled, and when they stop.
struct SamplingParams {
  int64_t seed = 0;
  int64_t samples = 1;  // the number of completions per prompt
  int64_t max_new_tokens = 1;
  model::Distribution distribution;
  std::vector<schema::TokenId> end_ids;  // the tokens that end a sample, such as EOS
  std::vector<std::string> stops;        // the strings that end a sample
  bool has_turns = false;  // multi-turn: a sample that stops gets a reply, and may continue
  // If not empty, each turn follows this grammar, in a form that only `Tokenizer` reads.
  std::string grammar = {};

  // Only served requests may set the fields below, because the trainer does not apply them when it
  // recomputes log-probabilities.
  model::TokenValues bias = {};  // added to the logits
  float presence_penalty = 0;    // subtracted from the logit of each id that is in the sample
  float frequency_penalty = 0;   // subtracted once for each occurrence of the id in the sample
  float repetition_penalty = 1;  // as in transformers, on each id of the prompt and the sample
  std::optional<int64_t> top_logprobs = {};  // how many likeliest tokens to return at each step
  bool scores_prompt = false;  // whether the prompt's own log-probabilities are returned too

  // Whether training needs a `schema::SamplingMask` for each token.
  [[nodiscard]] bool needs_masks() const { return !grammar.empty() || distribution.is_truncated(); }
};

// Returns the request to sample the next token of `group.samples[sample]` from batch row `row`. Its
// random number depends only on the seed, the step, the prompt's row in the data, the sample's
// index and the token's position, so batching does not affect it.
model::SampleRequest make_sample_request(const SamplingParams& sampling, const schema::Group& group,
                                         int64_t sample, int64_t row);

// Returns the request for the log-probability of a prompt's token `id`, at temperature 1.
model::SampleRequest make_score_request(const SamplingParams& sampling, schema::TokenId id,
                                        int64_t row);

}  // namespace rollmesh::generate
