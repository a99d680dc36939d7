#pragma once

#include "train/packer.h"

namespace rollmesh::train {

// Recomputes some tokens of one sample from the weights, and returns the largest difference from
// the sampler's log-probabilities. Without this check, a trainer that reuses the sampler's
// activations would agree with the sampler even where the sampler is wrong. No gradient changes.
//
// The sample and its tokens are chosen at random, seeded by the version of the weights. All workers
// of a replica must call this, and those of the last stage get the result.
double spot_check(const model::Model& model, const model::OutputHead& head,
                  model::ActivationCache& activations,
                  std::span<const schema::Group* const> groups);

}  // namespace rollmesh::train
