#pragma once

#include "algorithms/front.h"
#include "calls/sampler.h"
#include "generate/generator.h"

namespace rollmesh::algorithms {

// Samples and scores. Groups reach `observe` in the order in which they finish.
void evaluate(calls::Sampler& sampler, const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe);

}  // namespace rollmesh::algorithms
