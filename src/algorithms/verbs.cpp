#include "algorithms/verbs.h"

#include "algorithms/chain.h"
#include "calls/scorer.h"
#include "calls/trainer.h"

namespace rollmesh::algorithms::verbs {
namespace {

calls::Trainer open_trainer(calls::HostedModel& model, const model::Distribution& distribution,
                            const Objective& objective) {
  model.restore();
  return {model, distribution, describe(objective), make_loss};
}

spec::Metrics update_on(calls::Trainer& trainer, const std::vector<spec::Group>& groups,
                        int64_t step, const Check& check) {
  for (const spec::Group& group : groups) trainer.add(group);
  return calls::Trainer::update({&trainer, 1}, step, check).front();
}

std::vector<spec::Group*> addresses_of(std::vector<spec::Group>& groups) {
  std::vector<spec::Group*> addresses;
  for (spec::Group& group : groups) addresses.push_back(&group);
  return addresses;
}

}  // namespace

std::vector<spec::Group> sample(calls::Mirror& sampler, const generate::Sampling& sampling,
                                spec::Batch batch, const Check& check) {
  std::vector<spec::Group> groups(batch.groups.size());
  if (groups.empty()) return groups;
  sampler.make_room();
  sampler.refresh();
  std::optional<spec::Batch> next = std::move(batch);
  const Front front = {[&] { return std::exchange(next, {}); }, {check}};
  Chain chain(front, std::ssize(groups));
  chain.append_generate(sampler, sampling, calls::Keep::here);
  chain.append("gather", "", flow::make_task([&](flow::Ports& ports) {
                 auto group = ports.take<spec::Group>(spec::items::group);
                 groups.at(group.index) = std::move(group);
               }));
  chain.run(sampler.group().pool());
  return groups;
}

std::vector<spec::Scores> score(calls::Mirror& mirror, const model::Distribution& distribution,
                                const std::vector<spec::Group>& groups, const Check& check) {
  mirror.refresh();
  calls::Scorer scorer(mirror, distribution);
  std::vector<calls::Scoring> scorings;
  for (const spec::Group& group : groups) scorings.push_back(scorer.submit(group));
  std::vector<spec::Scores> scores;
  for (calls::Scoring& scoring : scorings) scores.push_back(scoring.get(check));
  return scores;
}

spec::Metrics train(calls::HostedModel& model, const model::Distribution& distribution,
                    const Objective& objective, const std::vector<spec::Group>& groups,
                    int64_t step, const Check& check) {
  calls::Trainer trainer = open_trainer(model, distribution, objective);
  return update_on(trainer, groups, step, check);
}

spec::Metrics train_and_score(calls::HostedModel& model, const model::Distribution& distribution,
                              const Objective& objective, std::vector<spec::Group>& groups,
                              std::vector<spec::Group>& waiting, int64_t step, const Check& check) {
  calls::Trainer trainer = open_trainer(model, distribution, objective);
  trainer.score(addresses_of(waiting), train::Part::counted, check);
  trainer.score_in_update(addresses_of(groups));
  return update_on(trainer, groups, step, check);
}

}  // namespace rollmesh::algorithms::verbs
