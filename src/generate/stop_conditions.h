#pragma once

#include "generate/sampling_params.h"
#include "generate/tokenizer.h"

namespace rollmesh::generate {

// Returns the tokens sampled since the environment's last reply. If there are more than `limit`, it
// returns only the last `limit`.
std::vector<schema::TokenId> newest_turn(const schema::Sample& sample, int64_t limit);

// Returns, for each sample, whether its newest token is an end id or completes a stop string.
std::vector<bool> find_stops(
    const std::vector<std::pair<const schema::Sample*, const SamplingParams*>>& samples,
    const Detokenizer& detokenize);

}  // namespace rollmesh::generate
