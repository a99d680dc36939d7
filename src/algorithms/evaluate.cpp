#include "algorithms/evaluate.h"

#include "algorithms/chain.h"
#include "algorithms/verbs.h"

namespace rollmesh::algorithms {

void evaluate(calls::Mirror& sampler, const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe) {
  constexpr int64_t groups_in_flight = 1024;
  sampler.make_room();
  sampler.refresh();
  Chain chain(front, groups_in_flight);
  chain.append_generate(sampler, sampling, calls::Keep::nowhere);
  chain.append_reward();
  chain.append_collect();
  chain.append("record", "", flow::make_task([&](flow::Ports& ports) {
                 observe(ports.take<spec::Group>(spec::items::group));
               }));
  chain.run(sampler.group().pool());
}

std::vector<train::Sums> measure_losses(calls::Mirror& mirror, const Objective& objective,
                                        const std::vector<spec::Group>& groups,
                                        const Check& check) {
  const std::unique_ptr<train::Loss> loss = make_loss(describe(objective));
  std::vector<train::Sums> sums;
  for (const spec::Scores& outputs : verbs::score(mirror, {}, groups, check)) {
    sums.push_back(train::measure(*loss, groups[sums.size()], outputs));
  }
  return sums;
}

}  // namespace rollmesh::algorithms
