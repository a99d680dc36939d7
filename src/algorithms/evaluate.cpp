#include "algorithms/evaluate.h"

#include "algorithms/graph_builder.h"
#include "algorithms/primitives.h"

namespace rollmesh::algorithms {

void evaluate(calls::WeightReplica& sampler, const generate::SamplingParams& sampling,
              const RunCallbacks& front, const std::function<void(schema::Group)>& observe) {
  constexpr int64_t groups_in_flight = 1024;
  sampler.offload_source();
  sampler.sync();
  GraphBuilder chain(front, groups_in_flight);
  chain.append_generate(sampler, sampling, calls::MaskStorage::nowhere);
  chain.append_reward();
  chain.append_collect();
  chain.append("record", "", dataflow::make_task([&](dataflow::Ports& ports) {
                 observe(ports.take<schema::Group>(schema::items::group));
               }));
  chain.run(sampler.group().pool());
}

std::vector<train::LossStats> measure_losses(calls::WeightReplica& mirror,
                                             const LossConfig& objective,
                                             const std::vector<schema::Group>& groups,
                                             const CancelCheck& check) {
  const std::unique_ptr<train::Loss> loss = make_loss(describe(objective));
  std::vector<train::LossStats> sums;
  for (const schema::Scores& outputs : primitives::score(mirror, {}, groups, check)) {
    sums.push_back(train::measure_loss(*loss, groups[sums.size()], outputs));
  }
  return sums;
}

}  // namespace rollmesh::algorithms
