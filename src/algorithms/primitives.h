#pragma once

#include "algorithms/losses.h"
#include "calls/weight_replica.h"

// The calls of the graphs one at a time, for a program that owns its loop. Each returns when it is
// done, and its results are whole on the controller. `check` may throw to cancel it.
namespace rollmesh::algorithms::primitives {

// In the batch's order.
std::vector<schema::Group> sample(calls::WeightReplica& sampler,
                                  const generate::SamplingParams& sampling, schema::Batch batch,
                                  const CancelCheck& check);

std::vector<schema::Scores> score(calls::WeightReplica& mirror,
                                  const model::Distribution& distribution,
                                  const std::vector<schema::Group>& groups,
                                  const CancelCheck& check);

// One update. `step` is for the learning rate's schedule.
schema::Metrics train(calls::DistributedModel& model, const model::Distribution& distribution,
                      const LossConfig& objective, const std::vector<schema::Group>& groups,
                      int64_t step, const CancelCheck& check);

// The same, for samples that may be trained on again, and with others `waiting` for a later update.
// On kernels that are not exact, those of both that the weights drew get their `old_log_probs`.
schema::Metrics train_and_score(calls::DistributedModel& model,
                                const model::Distribution& distribution,
                                const LossConfig& objective, std::vector<schema::Group>& groups,
                                std::vector<schema::Group>& waiting, int64_t step,
                                const CancelCheck& check);

}  // namespace rollmesh::algorithms::primitives
