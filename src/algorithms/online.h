#pragma once

#include "algorithms/advantages.h"
#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "algorithms/teacher.h"
#include "calls/train_task.h"
#include "calls/weight_replica.h"

namespace rollmesh::algorithms {

// The settings of a run of GRPO, one of its variants, PPO or distillation.
struct OnlineConfig {
  Range steps;       // the numbers of the steps to run, which count from 1
  int64_t rows = 1;  // the most prompts in a batch
  calls::UpdateSchedule updates;
  generate::SamplingParams sampling;
  AdvantageConfig advantage;
  LossConfig loss;
  double value_clip = 0.2;
  bool streams = true;  // if false, scoring and training wait until the whole batch is sampled
  // How many steps the sampler's weights may lag behind the trainer's. Above 0, neither the
  // sampler nor a trained model may offload. The sampler then needs its own copy of the weights,
  // unless agents sample.
  int64_t max_staleness = 0;
  // The most extra batches that DAPO's dynamic sampling may ask for in a step. A value above 0
  // needs a `max_staleness` of 0.
  int64_t resample = 0;
};

// `policy` and `critic` must have optimisers. A model that the settings do not need is null.
struct OnlineModels {
  calls::DistributedModel* policy = nullptr;
  calls::WeightReplica* sampler = nullptr;
  calls::WeightReplica* reference = nullptr;
  calls::DistributedModel* critic = nullptr;
  calls::WeightReplica* values = nullptr;  // the critic's weights, as the `values` call reads them
  std::optional<Teacher> teacher = {};
};

// `callbacks.next_batch` must supply a batch for each step, with that step's number. With
// `resample`, it must supply as many batches as it is asked for.
//
// `on_step` is called for every step that changed the weights, even if the run is being cancelled.
// While it runs, the weights and optimisers stay as that step left them, so it can save or evaluate
// them. The sampler is idle too, unless `max_staleness` is above 0.
void run_online(const OnlineModels& models, const OnlineConfig& config,
                const RunCallbacks& callbacks, const OnStep& on_step);

}  // namespace rollmesh::algorithms
