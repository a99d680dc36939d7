#pragma once

#include "spec/plan.h"
#include "train/packer.h"

namespace rollmesh::train {

// Gives each sample a frozen model's log-probabilities of its tokens. All of a replica's workers
// call it, and those of the last stage get the result, unless the command is cancelled.
void score_reference(const model::Decoder& decoder, const spec::Layout& layout,
                     const model::Distribution& distribution, spec::Group& group);

}  // namespace rollmesh::train
