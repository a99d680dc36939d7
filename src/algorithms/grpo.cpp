#include "algorithms/grpo.h"

#include "algorithms/metrics.h"
#include "base/stopwatch.h"
#include "calls/generate.h"
#include "calls/reference.h"
#include "calls/train.h"

namespace rollmesh::algorithms {

spec::Graph grpo_graph(int64_t rows, bool has_reference) {
  std::vector<spec::Call> rest = {{"advantage", ""}};
  if (has_reference) rest.insert(rest.end(), {{"reference", "reference"}, {"scored", "reference"}});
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

void run_grpo(calls::HostedModel& policy, const calls::HostedModel* reference,
              const spec::Plan& plan, const Grpo& settings, const Front& front,
              const std::function<void(spec::Record)>& observe) {
  if ((reference != nullptr) != (settings.objective.kl > 0)) {
    throw std::invalid_argument("GRPO takes a reference model if and only if kl is above 0");
  }
  const model::Distribution& distribution = settings.sampling.distribution;
  control::Tasks tasks = front_tasks(front);
  tasks["generate"] = std::make_unique<calls::Generate>(policy, plan.calls.at("generate"),
                                                        settings.sampling, /*for_training=*/true);
  tasks["advantage"] = edit_groups(assign_advantages);
  if (reference != nullptr) {
    tasks["reference"] = calls::send_to_reference(*reference, distribution);
    tasks["scored"] = calls::receive_from_reference();
  }
  tasks["train"] = std::make_unique<calls::Train>(policy, settings.updates, distribution,
                                                  std::make_unique<GrpoLoss>(settings.objective));
  Stopwatch step_watch;
  tasks["record"] = flow::make_task([&](flow::Ports& ports) {
    auto record = ports.take<spec::Record>(spec::items::record);
    record.metrics["step_seconds"] = step_watch.seconds();
    measure_samples(record);
    observe(std::move(record));
    step_watch = {};
    ports.emit(spec::items::weights, {});
  });
  control::run(grpo_graph(settings.rows, reference != nullptr), tasks, policy.group().pool(),
               front.monitor);
}

}  // namespace rollmesh::algorithms
