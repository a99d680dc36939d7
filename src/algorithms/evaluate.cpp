#include "algorithms/evaluate.h"

#include "generate/call.h"

namespace rollmesh::algorithms {

void evaluate(const model::Decoder& policy, const spec::Plan& plan,
              const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe) {
  constexpr int64_t groups_in_flight = 256;
  control::Calls calls = front_calls(front);
  calls["generate"] = std::make_unique<generate::GenerateCall>(
      policy, plan.calls.at("generate").layout, sampling, /*for_training=*/false);
  calls["record"] = flow::make_task(
      [&](flow::Ports& ports) { observe(ports.take<spec::Group>(spec::items::group)); });
  control::run(sampling_graph({{"record", ""}}, groups_in_flight), plan, calls, front.monitor);
}

}  // namespace rollmesh::algorithms
