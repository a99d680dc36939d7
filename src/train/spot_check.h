#pragma once

#include "train/packer.h"

namespace rollmesh::train {

// A trainer that reuses the sampler's activations agrees with the sampler even where that is wrong.
// So this computes some tokens of one sample again, from the weights, and returns the largest
// difference from the sampler's log-probabilities. It changes no gradient.
//
// The sample and its tokens are drawn anew for each version of the weights. All of a replica's
// workers call it, and those of the last stage get the result.
double spot_check(const model::Model& decoder, const model::OutputHead& head,
                  model::ActivationCache& memo, std::span<const schema::Group* const> groups);

}  // namespace rollmesh::train
