#include "calls/scorer.h"

#include "calls/group_transfer.h"
#include "calls/wire.h"
#include "train/scorer.h"

namespace rollmesh::calls {

Scorer::Scorer(const WeightReplica& mirror, const model::Distribution& distribution)
    : workers_(mirror.group()),
      call_("score"),
      settings_({{"model", mirror.name()},
                 {"options", mirror.options()},
                 {"distribution", distribution}}) {}

Scorer::Scorer(control::WorkerPool& pool, const std::string& classifier,
               const schema::Placement& placement)
    : workers_(pool, placement), call_("classify"), settings_({{"model", classifier}}) {
  workers_.run_on_all("open_classifier", {settings_}).get();
}

PendingScores Scorer::submit(const schema::Group& group) {
  Json arguments = settings_;
  arguments["group"] = send_group(group);
  return PendingScores(workers_.run_on_replica(balancer_.assign(group.count_tokens()), call_,
                                               {arguments}, {group.on_worker}));
}

control::CommandHandlers scorer_handlers(WorkerState& host) {
  const auto classifiers = std::make_shared<std::map<std::string, Classify>>();
  control::CommandHandlers calls;
  calls["score"] = [&host](control::Command& request) {
    const Json& arguments = request.arguments();
    request.respond(
        {train::score(host.decoder(request), arguments.at("options"), arguments.at("distribution"),
                      receive_group(host, arguments.at("group")))});
  };
  calls["open_classifier"] = [&host, classifiers](control::Command& request) {
    const std::string name = request.arguments().at("model");
    (*classifiers)[name] = host.platform.open_classifier(name);
  };
  calls["classify"] = [&host, classifiers](control::Command& request) {
    std::vector<std::vector<schema::TokenId>> sequences;
    for (schema::Sample& sample : receive_group(host, request.arguments().at("group")).samples) {
      sequences.push_back(std::move(sample.tokens));
    }
    request.respond({classifiers->at(request.arguments().at("model"))(sequences)});
  };
  return calls;
}

}  // namespace rollmesh::calls
