#pragma once

#include "spec/plan.h"
#include "train/packer.h"

namespace rollmesh::train {

// The model's output for each token under the mask. All of a replica's workers call it, and those
// of the last stage get the result, unless the command is cancelled.
spec::Scores score(const model::Decoder& decoder, const spec::Layout& layout,
                   const model::Distribution& distribution, const spec::Group& group);

}  // namespace rollmesh::train
