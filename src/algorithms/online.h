#pragma once

#include "algorithms/advantages.h"
#include "algorithms/front.h"
#include "algorithms/losses.h"
#include "calls/mirror.h"

namespace rollmesh::algorithms {

// GRPO, its family and PPO.
struct Online {
  Range steps;
  int64_t rows = 1;  // the most in a batch
  int64_t updates = 1;
  generate::Sampling sampling;
  Estimator estimator;
  Objective objective;
  double value_clip = 0.2;
  bool streams = true;        // otherwise nothing begins until the whole batch has been sampled
  int64_t max_staleness = 0;  // in steps. Above 0, the sampler must lag and nothing may offload.
  int64_t resample = 0;       // more batches for a step, at most. It needs fresh samples.
};

// Those that train have an optimiser. The last three are null where they are not needed.
struct OnlineModels {
  calls::HostedModel* policy = nullptr;
  calls::Mirror* sampler = nullptr;
  calls::Mirror* reference = nullptr;
  calls::HostedModel* critic = nullptr;
  calls::Mirror* values = nullptr;
};

// The front must have a batch for each step, with its number, or with `resample` as many as it is
// asked for. While `observe` runs, the weights and optimisers rest at the end of that step, and so
// does the sampler unless it is running ahead. It sees every step that changed them, even if the
// run is being cancelled.
void run_online(const OnlineModels& models, const Online& settings, const Front& front,
                const Observe& observe);

}  // namespace rollmesh::algorithms
