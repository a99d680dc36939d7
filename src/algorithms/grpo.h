#pragma once

#include "algorithms/front.h"
#include "algorithms/grpo_loss.h"
#include "calls/sampler.h"
#include "generate/generator.h"
#include "spec/graph.h"

namespace rollmesh::algorithms {

struct Grpo {
  int64_t rows = 1;  // the most in a batch
  int64_t updates = 1;
  generate::Sampling sampling;
  GrpoObjective objective;
};

// The sampling graph -> advantage -> [reference -> scored] -> train -> record, and one credit from
// record back to generate, which keeps every step on-policy. The plan adds the calls that
// reshard, offload, release and restore.
spec::Graph grpo_graph(int64_t rows, const spec::Plan& plan);

// Trains `policy`, which has an optimiser, until the front has no more batches. `reference` is null
// if `kl` is 0. While `observe` runs, the policy and its optimiser rest at the end of that step. It
// sees every step that changed them, even if the run is being cancelled.
void run_grpo(calls::HostedModel& policy, calls::Sampler& sampler,
              const calls::HostedModel* reference, const spec::Plan& plan, const Grpo& settings,
              const Front& front, const std::function<void(spec::Record)>& observe);

}  // namespace rollmesh::algorithms
