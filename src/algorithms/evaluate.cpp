#include "algorithms/evaluate.h"

#include "algorithms/node_tasks.h"
#include "calls/scorer.h"

namespace rollmesh::algorithms {

void evaluate(calls::WeightReplica& sampler, const generate::SamplingParams& sampling,
              const RunCallbacks& callbacks, const OnGroup& on_group) {
  sampler.offload_source();
  sampler.sync();
  const schema::GraphSettings settings = {.kind = schema::GraphKind::evaluation,
                                          .has_turns = sampling.has_turns,
                                          .samples = sampling.samples};
  RunResources resources = {.replicas = {{schema::call_names::generate, &sampler}},
                            .sampling = sampling,
                            .on_group = on_group};
  run_graph(settings, {}, std::move(resources), callbacks, sampler.group().pool());
}

std::vector<GroupLoss> measure_losses(calls::WeightReplica& replica,
                                      const model::Distribution& distribution,
                                      const LossConfig& config, std::vector<schema::Group> groups,
                                      const std::optional<Teacher>& teacher,
                                      const CancelCheck& check) {
  if (teacher) {
    replica.release();
    teacher->body->model().restore();
    std::vector<calls::PendingScores> states =
        calls::Scorer::for_teacher(*teacher->body).submit_all(groups);
    for (std::size_t index = 0; index < groups.size(); ++index)
      groups[index].teacher_states = states[index].get_teacher_states(check);
    teacher->body->model().offload();
  }
  replica.sync();
  const Json description = describe(config);
  const std::unique_ptr<train::Loss> loss = make_loss(description);
  std::vector<GroupLoss> losses;
  for (calls::PendingScores& pending : calls::Scorer::for_loss(replica, distribution, description,
                                                               teacher ? teacher->head : nullptr)
                                           .submit_all(groups)) {
    const train::LossStats stats = pending.get_loss(check);
    losses.push_back(
        {stats.loss, stats.denominator, stats.mean_metrics(*loss), stats.metric_count});
  }
  return losses;
}

}  // namespace rollmesh::algorithms
