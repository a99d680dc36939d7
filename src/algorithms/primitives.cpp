#include "algorithms/primitives.h"

#include "algorithms/node_tasks.h"
#include "calls/model_trainer.h"
#include "calls/scorer.h"

namespace rollmesh::algorithms::primitives {
namespace {

calls::ModelTrainer open_trainer(calls::DistributedModel& model,
                                 const model::Distribution& distribution, const LossConfig& loss) {
  model.restore();
  return {model, distribution, describe(loss), make_loss};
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
  // `next_batch` supplies the one batch, and then ends the run.
  const RunCallbacks callbacks = {[&] { return std::exchange(next, {}); }, {check}};
  const schema::GraphSettings settings = {.kind = schema::GraphKind::sampling,
                                          .has_turns = sampling.has_turns,
                                          .rows = std::ssize(groups),
                                          .samples = sampling.samples};
  RunResources resources = {
      .replicas = {{schema::call_names::generate, &sampler}},
      .sampling = sampling,
      .mask_storage = calls::MaskStorage::on_controller,
      .on_group = [&](schema::Group group) { groups.at(group.index) = std::move(group); }};
  run_graph(settings, {}, std::move(resources), callbacks, sampler.group().pool());
  return groups;
}

std::vector<schema::Scores> score(calls::WeightReplica& replica,
                                  const model::Distribution& distribution,
                                  const std::vector<schema::Group>& groups,
                                  const CancelCheck& check) {
  replica.sync();
  std::vector<schema::Scores> scores;
  for (calls::PendingScores& each : calls::Scorer(replica, distribution).submit_all(groups))
    scores.push_back(each.get(check));
  return scores;
}

schema::Metrics train(calls::DistributedModel& model, const model::Distribution& distribution,
                      const LossConfig& loss, const std::vector<schema::Group>& groups,
                      int64_t step, const CancelCheck& check) {
  calls::ModelTrainer trainer = open_trainer(model, distribution, loss);
  return update_on(trainer, groups, step, check);
}

schema::Metrics train_and_score(calls::DistributedModel& model,
                                const model::Distribution& distribution, const LossConfig& loss,
                                std::vector<schema::Group>& groups,
                                std::vector<schema::Group>& later_groups, int64_t step,
                                const CancelCheck& check) {
  calls::ModelTrainer trainer = open_trainer(model, distribution, loss);
  trainer.score(addresses_of(later_groups), train::Participation::counted, check);
  trainer.score_in_update(addresses_of(groups));
  return update_on(trainer, groups, step, check);
}

}  // namespace rollmesh::algorithms::primitives
