#pragma once

#include <functional>
#include <string>

#include "model/head.h"
#include "spec/rollout.h"

namespace rollmesh::generate {

// The text of each list of tokens, special ones included.
using Decode =
    std::function<std::vector<std::string>(const std::vector<std::vector<spec::Token>>&)>;

struct Sampling {
  int64_t seed = 0;
  int64_t samples = 1;
  int64_t max_new_tokens = 1;
  model::Distribution distribution;
  std::vector<spec::Token> end_ids;
  std::vector<std::string> stops;
  bool has_turns = false;  // a sample that stops is answered, and may go on

  // Only a server's requests have these, since training does not repeat them.
  model::Marks bias = {};
  float presence_penalty = 0;   // off the logit of each id that the sample has
  float frequency_penalty = 0;  // likewise, for each time that it has it
  std::optional<int64_t> alternatives = {};
};

// The draw of a sample's next token. Its noise depends on (seed, step, row, sample, position)
// alone.
model::Draw make_draw(const Sampling& sampling, const spec::Group& group, int64_t sample,
                      int64_t row);

// The tokens that a sample has drawn since it was last answered, but at most `limit`.
std::vector<spec::Token> newest_turn(const spec::Sample& sample, int64_t limit);

// Whether each sample's newest token is an end id, or completes a stop string.
std::vector<bool> find_stops(
    const std::vector<std::pair<const spec::Sample*, const Sampling*>>& samples,
    const Decode& decode);

}  // namespace rollmesh::generate
