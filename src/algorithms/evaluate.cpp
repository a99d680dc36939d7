#include "algorithms/evaluate.h"

#include "calls/generate.h"

namespace rollmesh::algorithms {

void evaluate(calls::Sampler& sampler, const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe) {
  constexpr int64_t groups_in_flight = 256;
  sampler.make_room();
  sampler.refresh();
  control::Tasks tasks = front_tasks(front);
  tasks["generate"] = std::make_unique<calls::Generate>(sampler, sampling,
                                                        /*for_training=*/false);
  tasks["record"] = flow::make_task(
      [&](flow::Ports& ports) { observe(ports.take<spec::Group>(spec::items::group)); });
  control::run(sampling_graph({{"record", ""}}, groups_in_flight), tasks, sampler.group().pool(),
               front.monitor);
}

}  // namespace rollmesh::algorithms
