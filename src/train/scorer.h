#pragma once

#include "base/error.h"
#include "spec/plan.h"
#include "train/packer.h"

namespace rollmesh::train {

// Gives each sample a frozen model's log-probabilities of its tokens.
void score_reference(const model::Decoder& decoder, const spec::Layout& layout,
                     const model::Distribution& distribution, spec::Group& group,
                     const Check& check);

}  // namespace rollmesh::train
