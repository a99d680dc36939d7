#include "calls/scorer.h"

#include "calls/groups.h"
#include "calls/wire.h"
#include "train/scorer.h"

namespace rollmesh::calls {

Scorer::Scorer(const Mirror& mirror, const model::Distribution& distribution)
    : workers_(mirror.group()),
      call_("score"),
      settings_(
          {{"model", mirror.name()}, {"layout", mirror.layout()}, {"distribution", distribution}}) {
}

Scorer::Scorer(control::Pool& pool, const std::string& classifier, const spec::Placement& placement)
    : workers_(pool, placement), call_("classify"), settings_({{"model", classifier}}) {
  workers_.all("open_classifier", {settings_}).get();
}

Scoring Scorer::submit(const spec::Group& group) {
  Json arguments = settings_;
  arguments["group"] = send_group(group);
  return Scoring(
      workers_.one(balancer_.assign(group.count_tokens()), call_, {arguments}, {group.whole}));
}

control::Calls scorer_calls(Host& host) {
  const auto classifiers = std::make_shared<std::map<std::string, Classify>>();
  control::Calls calls;
  calls["score"] = [&host](control::Request& request) {
    const Json& arguments = request.arguments();
    request.answer(
        {train::score(host.decoder(request), arguments.at("layout"), arguments.at("distribution"),
                      receive_group(host, arguments.at("group")))});
  };
  calls["open_classifier"] = [&host, classifiers](control::Request& request) {
    const std::string name = request.arguments().at("model");
    (*classifiers)[name] = host.platform.open_classifier(name);
  };
  calls["classify"] = [&host, classifiers](control::Request& request) {
    std::vector<std::vector<spec::Token>> sequences;
    for (spec::Sample& sample : receive_group(host, request.arguments().at("group")).samples) {
      sequences.push_back(std::move(sample.tokens));
    }
    request.answer({classifiers->at(request.arguments().at("model"))(sequences)});
  };
  return calls;
}

}  // namespace rollmesh::calls
