#pragma once

#include "algorithms/losses.h"
#include "calls/mirror.h"

// The calls of the graphs one at a time, for a program that owns its loop. Each returns when it is
// done, and its results are whole on the controller. `check` may throw to cancel it.
namespace rollmesh::algorithms::verbs {

// In the batch's order.
std::vector<spec::Group> sample(calls::Mirror& sampler, const generate::Sampling& sampling,
                                spec::Batch batch, const Check& check);

std::vector<spec::Scores> score(calls::Mirror& mirror, const model::Distribution& distribution,
                                const std::vector<spec::Group>& groups, const Check& check);

// One update. `step` is for the learning rate's schedule.
spec::Metrics train(calls::HostedModel& model, const model::Distribution& distribution,
                    const Objective& objective, const std::vector<spec::Group>& groups,
                    int64_t step, const Check& check);

// The same, for samples that may be trained on again, and with others `waiting` for a later update.
// On kernels that are not exact, those of both that the weights drew get their `old_log_probs`.
spec::Metrics train_and_score(calls::HostedModel& model, const model::Distribution& distribution,
                              const Objective& objective, std::vector<spec::Group>& groups,
                              std::vector<spec::Group>& waiting, int64_t step, const Check& check);

}  // namespace rollmesh::algorithms::verbs
