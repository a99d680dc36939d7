#include "algorithms/primitives.h"

#include "algorithms/graph_builder.h"
#include "calls/model_trainer.h"
#include "calls/scorer.h"

namespace rollmesh::algorithms::primitives {
namespace {

calls::ModelTrainer open_trainer(calls::DistributedModel& model,
                                 const model::Distribution& distribution,
                                 const LossConfig& objective) {
  model.restore();
  return {model, distribution, describe(objective), make_loss};
}

schema::Metrics update_on(calls::ModelTrainer& trainer, const std::vector<schema::Group>& groups,
                          int64_t step, const CancelCheck& check) {
  for (const schema::Group& group : groups) trainer.add(group);
  return calls::ModelTrainer::update({&trainer, 1}, step, check).front();
}

std::vector<schema::Group*> addresses_of(std::vector<schema::Group>& groups) {
  std::vector<schema::Group*> addresses;
  for (schema::Group& group : groups) addresses.push_back(&group);
  return addresses;
}

}  // namespace

std::vector<schema::Group> sample(calls::WeightReplica& sampler,
                                  const generate::SamplingParams& sampling, schema::Batch batch,
                                  const CancelCheck& check) {
  std::vector<schema::Group> groups(batch.groups.size());
  if (groups.empty()) return groups;
  sampler.offload_source();
  sampler.sync();
  std::optional<schema::Batch> next = std::move(batch);
  const RunCallbacks front = {[&] { return std::exchange(next, {}); }, {check}};
  GraphBuilder chain(front, std::ssize(groups));
  chain.append_generate(sampler, sampling, calls::MaskStorage::here);
  chain.append("gather", "", dataflow::make_task([&](dataflow::Ports& ports) {
                 auto group = ports.take<schema::Group>(schema::items::group);
                 groups.at(group.index) = std::move(group);
               }));
  chain.run(sampler.group().pool());
  return groups;
}

std::vector<schema::Scores> score(calls::WeightReplica& mirror,
                                  const model::Distribution& distribution,
                                  const std::vector<schema::Group>& groups,
                                  const CancelCheck& check) {
  mirror.sync();
  calls::Scorer scorer(mirror, distribution);
  std::vector<calls::PendingScores> scorings;
  for (const schema::Group& group : groups) scorings.push_back(scorer.submit(group));
  std::vector<schema::Scores> scores;
  for (calls::PendingScores& scoring : scorings) scores.push_back(scoring.get(check));
  return scores;
}

schema::Metrics train(calls::DistributedModel& model, const model::Distribution& distribution,
                      const LossConfig& objective, const std::vector<schema::Group>& groups,
                      int64_t step, const CancelCheck& check) {
  calls::ModelTrainer trainer = open_trainer(model, distribution, objective);
  return update_on(trainer, groups, step, check);
}

schema::Metrics train_and_score(calls::DistributedModel& model,
                                const model::Distribution& distribution,
                                const LossConfig& objective, std::vector<schema::Group>& groups,
                                std::vector<schema::Group>& waiting, int64_t step,
                                const CancelCheck& check) {
  calls::ModelTrainer trainer = open_trainer(model, distribution, objective);
  trainer.score(addresses_of(waiting), train::Participation::counted, check);
  trainer.score_in_update(addresses_of(groups));
  return update_on(trainer, groups, step, check);
}

}  // namespace rollmesh::algorithms::primitives
