#include "algorithms/grpo.h"

#include "algorithms/metrics.h"
#include "base/stopwatch.h"
#include "generate/call.h"
#include "train/reference_call.h"
#include "train/train_call.h"

namespace rollmesh::algorithms {

spec::Graph grpo_graph(int64_t rows, bool has_reference) {
  std::vector<spec::Call> rest = {{"advantage", ""}};
  if (has_reference) rest.push_back({"reference", "reference"});
  rest.push_back({"train", "policy"});
  spec::Graph graph = sampling_graph(rest, rows);
  graph.calls.push_back({"record", ""});
  graph.edges.push_back(
      {.from = "train", .to = "record", .item = spec::items::record, .outlives_failure = true});
  graph.edges.push_back({.from = "record",
                         .to = "generate",
                         .item = spec::items::weights,
                         .credits = 1,
                         .primed = 1});
  return graph;
}

void run_grpo(const model::Decoder& policy, train::Optimizer& optimizer,
              const model::Decoder* reference, const spec::Plan& plan, const Grpo& settings,
              const Front& front, const std::function<void(spec::Record)>& observe) {
  if ((reference != nullptr) != (settings.objective.kl > 0)) {
    throw std::invalid_argument("GRPO takes a reference model if and only if kl is above 0");
  }
  const model::Distribution& distribution = settings.sampling.distribution;
  const auto layout = [&](const char* call) { return plan.calls.at(call).layout; };
  control::Calls calls = front_calls(front);
  calls["generate"] = std::make_unique<generate::GenerateCall>(
      policy, layout("generate"), settings.sampling, /*for_training=*/true);
  calls["advantage"] = edit_groups(assign_advantages);
  if (reference != nullptr) {
    calls["reference"] =
        std::make_unique<train::ReferenceCall>(*reference, layout("reference"), distribution);
  }
  calls["train"] = std::make_unique<train::TrainCall>(
      policy, optimizer, layout("train"), train::Training{settings.updates, distribution},
      std::make_unique<GrpoLoss>(settings.objective));
  Stopwatch step_watch;
  calls["record"] = flow::make_task([&](flow::Ports& ports) {
    auto record = ports.take<spec::Record>(spec::items::record);
    record.metrics["step_seconds"] = step_watch.seconds();
    measure_samples(record);
    observe(std::move(record));
    step_watch = {};
    ports.emit(spec::items::weights, {});
  });
  control::run(grpo_graph(settings.rows, reference != nullptr), plan, calls, front.monitor);
}

}  // namespace rollmesh::algorithms
