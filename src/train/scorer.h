#pragma once

#include "schema/parallel/placement.h"
#include "train/packer.h"

namespace rollmesh::train {

using OnOutput = std::function<void(const TokenOrigin& origin, float output)>;

// A forward pass alone. All of a replica's workers call it, and those of the last stage are told of
// each target's output. Replicas that shard their weights must all call it, even with no batches.
void score_batches(const model::Model& decoder, const model::OutputHead& head,
                   const std::vector<MicroBatch>& batches, const OnOutput& on_output);

// The model's output for each token under the mask. All of a replica's workers call it, and those
// of the last stage get the result, unless the command is cancelled.
schema::Scores score(const model::Model& decoder, const schema::CallOptions& layout,
                     const model::Distribution& distribution, const schema::Group& group);

}  // namespace rollmesh::train
