#include "calls/reference.h"

#include "calls/wire.h"
#include "spec/balancer.h"
#include "train/scorer.h"

namespace rollmesh::calls {
namespace {

struct Scoring {
  spec::Group group;
  control::Future result;
};

double sum_divergence(const spec::Group& group) {
  double sum = 0;
  for (const spec::Sample& sample : group.samples) {
    for (std::size_t index = 0; index < sample.tokens.size(); ++index) {
      if (!sample.mask[index]) continue;
      sum += train::k3(sample.log_probs[index], sample.reference_log_probs[index]).value;
    }
  }
  return sum;
}

}  // namespace

std::unique_ptr<flow::Task> send_to_reference(const HostedModel& model,
                                              const model::Distribution& distribution) {
  const control::WorkerGroup& workers = model.group();
  const Json settings = {{"model", model.name()},
                         {"layout", workers.placement().layout},
                         {"distribution", distribution}};
  return flow::make_task([&workers, settings, balancer = spec::Balancer(workers.replicas())](
                             flow::Ports& ports) mutable {
    auto group = ports.take<spec::Group>(spec::items::group);
    int64_t tokens = std::ssize(group.prompt.tokens);
    for (const spec::Sample& sample : group.samples) tokens += std::ssize(sample.tokens);
    Json arguments = settings;
    arguments["group"] = *group.whole;
    control::Future result = workers.one(balancer.assign(tokens), "reference", {arguments},
                                         {std::exchange(group.whole, {})});
    ports.emit(spec::items::group, Scoring{std::move(group), std::move(result)});
  });
}

std::unique_ptr<flow::Task> receive_from_reference() {
  return flow::make_task([](flow::Ports& ports) {
    auto [group, result] = ports.take<Scoring>(spec::items::group);
    const control::Answer answer = result.next([&] { ports.check_cancelled(); });
    group.divergence = answer.value.body.get<double>();
    group.whole = answer.kept;
    ports.emit(spec::items::group, std::move(group));
  });
}

control::Calls reference_calls(Host& host) {
  const auto score = [&](control::Request& request) {
    const Json& arguments = request.arguments();
    spec::Group group = host.worker.fetch(arguments.at("group")).body;
    train::score_reference(host.decoder(request), arguments.at("layout"),
                           arguments.at("distribution"), group);
    request.answer({sum_divergence(group)}, 0, control::Message{group});
  };
  return {{"reference", score}};
}

}  // namespace rollmesh::calls
