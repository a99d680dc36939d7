#include "algorithms/grpo.h"

#include "algorithms/metrics.h"
#include "generate/call.h"
#include "train/reference_call.h"
#include "train/train_call.h"

namespace rollmesh::algorithms {

spec::Graph grpo_graph(int64_t rows, bool has_reference) {
  std::vector<spec::Call> chain = {{"generate", "policy"}, {"reward", ""}, {"advantage", ""}};
  if (has_reference) chain.push_back({"reference", "reference"});
  chain.push_back({"train", "policy"});

  spec::Graph graph = {.calls = {{"rows", ""}, {"record", ""}},
                       .edges = {{.from = "rows", .to = "generate", .item = spec::items::batch},
                                 {.from = "train",
                                  .to = "generate",
                                  .item = spec::items::weights,
                                  .credits = 1,
                                  .primed = 1},
                                 {.from = "train", .to = "record", .item = spec::items::record}}};
  graph.calls.insert(graph.calls.end(), chain.begin(), chain.end());
  // Room for a whole batch, so that generation never pauses while it holds the KV cache.
  for (std::size_t link = 1; link < chain.size(); ++link) {
    graph.edges.push_back({.from = chain[link - 1].name,
                           .to = chain[link].name,
                           .item = spec::items::group,
                           .credits = rows});
  }
  return graph;
}

void run_grpo(model::Decoder& policy, const model::Decoder* reference, const spec::Plan& plan,
              const Grpo& settings, const Front& front,
              const std::function<void(spec::Record)>& observe) {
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
      policy, layout("train"),
      train::Training{settings.updates, distribution, settings.optimization},
      std::make_unique<GrpoLoss>(settings.objective));
  calls["record"] = sink<spec::Record>(spec::items::record, [&](spec::Record record) {
    measure_samples(record);
    observe(std::move(record));
  });
  control::run(grpo_graph(settings.rows, reference != nullptr), plan, calls, front.poll);
}

}  // namespace rollmesh::algorithms
