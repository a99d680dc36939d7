#pragma once

#include "algorithms/losses.h"
#include "calls/weight_replica.h"

// Sampling, scoring and training as blocking functions, for a program that writes its own training
// loop. Each function brings its complete results to the controller. To cancel one, throw from its
// `check` callback.
namespace rollmesh::algorithms::primitives {

// Returns a group of samples for each prompt, in the batch's order.
std::vector<schema::Group> sample(calls::WeightReplica& sampler,
                                  const generate::SamplingParams& sampling, schema::Batch batch,
                                  const CancelCheck& check);

// Returns each group's per-token log-probabilities, or its scalar head's outputs.
std::vector<schema::Scores> score(calls::WeightReplica& replica,
                                  const model::Distribution& distribution,
                                  const std::vector<schema::Group>& groups,
                                  const CancelCheck& check);

// Makes one optimiser update. `step` selects the learning rate from its schedule.
schema::Metrics train(calls::DistributedModel& model, const model::Distribution& distribution,
                      const LossConfig& loss, const std::vector<schema::Group>& groups,
                      int64_t step, const CancelCheck& check);

// Makes one update like `train`, for a loop that makes several updates from one sampled batch. On
// kernels that are not exact (batch-invariant), it also fills `old_log_probs` in each sample of
// `groups` and `later_groups` that the current weights sampled, since later updates compute their
// importance ratios from that field.
schema::Metrics train_and_score(calls::DistributedModel& model,
                                const model::Distribution& distribution, const LossConfig& loss,
                                std::vector<schema::Group>& groups,
                                std::vector<schema::Group>& later_groups, int64_t step,
                                const CancelCheck& check);

}  // namespace rollmesh::algorithms::primitives
