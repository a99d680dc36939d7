#pragma once

#include "algorithms/losses.h"
#include "algorithms/run_callbacks.h"
#include "algorithms/teacher.h"

namespace rollmesh::algorithms {

// Samples completions for every batch and collects their rewards, without training. `on_group` gets
// the groups in the order in which they finish.
void evaluate(calls::WeightReplica& sampler, const generate::SamplingParams& sampling,
              const RunCallbacks& callbacks, const OnGroup& on_group);

// A loss on one group. The loss of several groups is the sum of their `loss` over that of their
// `denominator`, and a metric is the mean of theirs, weighted by `metric_count`.
struct GroupLoss {
  double loss = 0;
  double denominator = 0;
  schema::Metrics metrics;
  int64_t metric_count = 0;
};

// Returns the loss of each group. No weight changes. A loss with distillation needs the `teacher`,
// which takes turns with `replica` on the devices as it does with the sampler in a step.
std::vector<GroupLoss> measure_losses(calls::WeightReplica& replica,
                                      const model::Distribution& distribution,
                                      const LossConfig& config, std::vector<schema::Group> groups,
                                      const std::optional<Teacher>& teacher,
                                      const CancelCheck& check);

}  // namespace rollmesh::algorithms
