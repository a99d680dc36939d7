#include "algorithms/evaluate.h"

#include "generate/call.h"

namespace rollmesh::algorithms {

void evaluate(const model::Decoder& policy, const spec::Plan& plan,
              const generate::Sampling& sampling, const Front& front,
              const std::function<void(spec::Group)>& observe) {
  const spec::Graph graph = {
      .calls = {{"rows", ""}, {"generate", "policy"}, {"reward", ""}, {"record", ""}},
      .edges = {{.from = "rows", .to = "generate", .item = spec::items::batch},
                {.from = "generate", .to = "reward", .item = spec::items::group},
                {.from = "reward", .to = "record", .item = spec::items::group}}};
  control::Calls calls = front_calls(front);
  calls["generate"] = std::make_unique<generate::GenerateCall>(
      policy, plan.calls.at("generate").layout, sampling, /*for_training=*/false);
  calls["record"] = sink(spec::items::group, observe);
  control::run(graph, plan, calls, front.poll);
}

}  // namespace rollmesh::algorithms
