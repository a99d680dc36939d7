#include "algorithms/evaluate.h"

#include "algorithms/node_tasks.h"
#include "algorithms/primitives.h"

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

std::vector<train::LossStats> measure_losses(calls::WeightReplica& replica,
                                             const LossConfig& config,
                                             const std::vector<schema::Group>& groups,
                                             const CancelCheck& check) {
  const std::unique_ptr<train::Loss> loss = make_loss(describe(config));
  std::vector<train::LossStats> stats;
  for (const schema::Scores& outputs : primitives::score(replica, {}, groups, check)) {
    stats.push_back(train::measure_loss(*loss, groups[stats.size()], outputs));
  }
  return stats;
}

}  // namespace rollmesh::algorithms
