#pragma once

#include "algorithms/front.h"
#include "algorithms/grpo_loss.h"
#include "generate/generator.h"
#include "spec/graph.h"
#include "train/optimizer.h"

namespace rollmesh::algorithms {

struct Grpo {
  int64_t rows = 1;  // the most in a batch
  int64_t updates = 1;
  generate::Sampling sampling;
  GrpoObjective objective;
  train::Optimization optimization;
};

// rows -> generate -> reward -> advantage -> [reference] -> train -> record, and one credit from
// train back to generate, which keeps every step on-policy.
spec::Graph grpo_graph(int64_t rows, bool has_reference);

// Trains `policy` until the front has no more batches. `reference` is null if `kl` is 0.
void run_grpo(model::Decoder& policy, const model::Decoder* reference, const spec::Plan& plan,
              const Grpo& settings, const Front& front,
              const std::function<void(spec::Record)>& observe);

}  // namespace rollmesh::algorithms
