#include "calls/scorer.h"

#include "calls/group_transfer.h"
#include "calls/wire.h"
#include "train/scorer.h"

namespace rollmesh::calls {

Scorer::Scorer(const WeightReplica& replica, const model::Distribution& distribution)
    : workers_(replica.group()),
      command_name_("score"),
      arguments_({{"model", replica.name()},
                  {"options", replica.options()},
                  {"distribution", distribution}}) {}

Scorer::Scorer(control::WorkerPool& pool, const std::string& classifier,
               const schema::Placement& placement)
    : workers_(pool, placement), command_name_("classify"), arguments_({{"model", classifier}}) {
  workers_.run_on_all("open_classifier", {arguments_}).get();
}

PendingScores Scorer::submit(const schema::Group& group) {
  Json arguments = arguments_;
  arguments["group"] = encode_group(group);
  return PendingScores(workers_.run_on_replica(balancer_.assign(group.count_tokens()),
                                               command_name_, {arguments}, group.list_results()));
}

control::CommandHandlers scorer_handlers(WorkerState& state) {
  const auto classifiers = std::make_shared<std::map<std::string, Classify>>();
  control::CommandHandlers handlers;
  handlers["score"] = [&state](control::Command& command) {
    const Json& arguments = command.arguments();
    command.respond(
        {train::score(state.shard(command), arguments.at("options"), arguments.at("distribution"),
                      decode_group(state, arguments.at("group")), &state.mask_store)});
  };
  handlers["open_classifier"] = [&state, classifiers](control::Command& command) {
    const std::string name = command.arguments().at("model");
    (*classifiers)[name] = state.hooks.open_classifier(name);
  };
  handlers["classify"] = [&state, classifiers](control::Command& command) {
    std::vector<std::vector<schema::TokenId>> sequences;
    for (schema::Sample& sample : decode_group(state, command.arguments().at("group")).samples) {
      sequences.push_back(std::move(sample.tokens));
    }
    command.respond({classifiers->at(command.arguments().at("model"))(sequences)});
  };
  return handlers;
}

}  // namespace rollmesh::calls
