#include "algorithms/grpo.h"

#include "algorithms/metrics.h"
#include "algorithms/turns.h"
#include "base/stopwatch.h"
#include "calls/generate.h"
#include "calls/reference.h"
#include "calls/train.h"

namespace rollmesh::algorithms {

spec::Graph grpo_graph(int64_t rows, const spec::Plan& plan) {
  const spec::Placement& generate = plan.calls.at("generate");
  const spec::Placement& train = plan.calls.at("train");
  const bool has_copy = !spec::can_share_weights(generate, train);
  const bool has_reference = plan.calls.contains("reference");
  const bool offloads_reference = has_reference && plan.calls.at("reference").layout.offload;

  std::vector<spec::Call> rest = {{"advantage", ""}};
  if (has_copy && generate.layout.offload) rest.push_back({"release", "policy"});
  if (offloads_reference) rest.push_back({"restore reference", "reference"});
  if (has_reference) rest.insert(rest.end(), {{"reference", "reference"}, {"scored", "reference"}});
  if (offloads_reference) rest.push_back({"offload reference", "reference"});
  if (train.layout.offload) rest.push_back({"restore", "policy"});
  rest.push_back({"train", "policy"});
  spec::Graph graph = sampling_graph(rest, rows);

  graph.calls.push_back({"record", ""});
  graph.edges.push_back(
      {.from = "train", .to = "record", .item = spec::items::record, .outlives_failure = true});
  const auto pass_weights = [&](const std::string& to) {
    const std::string& from = graph.calls.back().name;
    graph.edges.push_back({from, to, spec::items::weights, 1, from == "record" ? 1 : 0});
    if (to != "generate") graph.calls.push_back({to, "policy"});
  };
  if (train.layout.offload) pass_weights("offload");
  if (has_copy) pass_weights("reshard");
  pass_weights("generate");
  return graph;
}

void run_grpo(calls::HostedModel& policy, calls::Sampler& sampler,
              const calls::HostedModel* reference, const spec::Plan& plan, const Grpo& settings,
              const Front& front, const std::function<void(spec::Record)>& observe) {
  if ((reference != nullptr) != (settings.objective.kl > 0)) {
    throw std::invalid_argument("GRPO takes a reference model if and only if kl is above 0");
  }
  const model::Distribution& distribution = settings.sampling.distribution;
  control::Tasks tasks = front_tasks(front);
  tasks["offload"] = before_weights([&] { sampler.make_room(); });
  tasks["reshard"] = before_weights([&] { sampler.refresh(); });
  tasks["generate"] =
      std::make_unique<calls::Generate>(sampler, settings.sampling, /*for_training=*/true);
  tasks["advantage"] = edit_groups(assign_advantages);
  tasks["release"] = before_first_group([&] { sampler.release(); });
  if (reference != nullptr) {
    tasks["restore reference"] = before_first_group([&] { reference->restore(); });
    tasks["reference"] = calls::send_to_reference(*reference, distribution);
    tasks["scored"] = calls::receive_from_reference();
    tasks["offload reference"] = after_last_group([&] { reference->offload(); });
  }
  tasks["restore"] = before_first_group([&] { policy.restore(); });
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
  control::run(grpo_graph(settings.rows, plan), tasks, policy.group().pool(), front.monitor);
}

}  // namespace rollmesh::algorithms
