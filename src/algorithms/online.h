#pragma once

#include "algorithms/advantages.h"
#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "calls/weight_replica.h"

namespace rollmesh::algorithms {

// GRPO, its family and PPO.
struct OnlineConfig {
  Range steps;
  int64_t rows = 1;  // the most in a batch
  int64_t updates = 1;
  generate::SamplingParams sampling;
  AdvantageConfig estimator;
  LossConfig objective;
  double value_clip = 0.2;
  bool streams = true;        // otherwise nothing begins until the whole batch has been sampled
  int64_t max_staleness = 0;  // in steps. Above 0, the sampler must lag and nothing may offload.
  int64_t resample = 0;       // more batches for a step, at most. It needs fresh samples.
};

// Those that train have an optimiser. The last three are null where they are not needed.
struct OnlineModels {
  calls::DistributedModel* policy = nullptr;
  calls::WeightReplica* sampler = nullptr;
  calls::WeightReplica* reference = nullptr;
  calls::DistributedModel* critic = nullptr;
  calls::WeightReplica* values = nullptr;
};

// The front must have a batch for each step, with its number, or with `resample` as many as it is
// asked for. While `observe` runs, the weights and optimisers rest at the end of that step, and so
// does the sampler unless it is running ahead. It sees every step that changed them, even if the
// run is being cancelled.
void run_online(const OnlineModels& models, const OnlineConfig& settings, const RunCallbacks& front,
                const OnStep& observe);

}  // namespace rollmesh::algorithms
