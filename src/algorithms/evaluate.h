#pragma once

#include "algorithms/front.h"
#include "calls/hosted_model.h"
#include "generate/generator.h"

namespace rollmesh::algorithms {

// Samples and scores. Groups reach `observe` in the order in which they finish.
void evaluate(const calls::HostedModel& policy, const spec::Plan& plan,
              const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe);

}  // namespace rollmesh::algorithms
