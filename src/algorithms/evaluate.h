#pragma once

#include "algorithms/front.h"
#include "algorithms/losses.h"
#include "calls/mirror.h"

namespace rollmesh::algorithms {

// Samples and scores. Groups reach `observe` in the order in which they finish.
void evaluate(calls::Mirror& sampler, const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe);

// The loss of each group of given samples. Nothing is trained.
std::vector<train::Sums> measure_losses(calls::Mirror& mirror, const Objective& objective,
                                        const std::vector<spec::Group>& groups, const Check& check);

}  // namespace rollmesh::algorithms
