#pragma once

#include <functional>
#include <string>

#include "model/heads/sampler.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// The text of each list of tokens, special ones included.
using Detokenizer =
    std::function<std::vector<std::string>(const std::vector<std::vector<schema::TokenId>>&)>;

struct SamplingParams {
  int64_t seed = 0;
  int64_t samples = 1;
  int64_t max_new_tokens = 1;
  model::Distribution distribution;
  std::vector<schema::TokenId> end_ids;
  std::vector<std::string> stops;
  bool has_turns = false;  // a sample that stops is answered, and may go on

  // Only a server's requests have these, since training does not repeat them.
  model::TokenValues bias = {};
  float presence_penalty = 0;   // off the logit of each id that the sample has
  float frequency_penalty = 0;  // likewise, for each time that it has it
  std::optional<int64_t> alternatives = {};
};

// The draw of a sample's next token. Its noise depends on (seed, step, row, sample, position)
// alone.
model::SampleRequest make_sample_request(const SamplingParams& sampling, const schema::Group& group,
                                         int64_t sample, int64_t row);

// The tokens that a sample has drawn since it was last answered, but at most `limit`.
std::vector<schema::TokenId> newest_turn(const schema::Sample& sample, int64_t limit);

// Whether each sample's newest token is an end id, or completes a stop string.
std::vector<bool> find_stops(
    const std::vector<std::pair<const schema::Sample*, const SamplingParams*>>& samples,
    const Detokenizer& decode);

}  // namespace rollmesh::generate
