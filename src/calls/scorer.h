#pragma once

#include "calls/mirror.h"
#include "spec/balancer.h"

namespace rollmesh::calls {

// A group's scores, on their way. They can be taken once.
class Scoring {
 public:
  explicit Scoring(control::Future future) : future_(std::move(future)) {}

  spec::Scores get(const Check& check) { return future_.next(check).value.body; }
  // Waits at most that long.
  std::optional<spec::Scores> poll(Seconds timeout) {
    return future_.is_done(timeout) ? std::optional(get({})) : std::nullopt;
  }

 private:
  control::Future future_;
};

// Hands groups to a model's replicas without waiting, so that they all work at once.
class Scorer {
 public:
  // For each token's log-probability, or a scalar head's number before it.
  Scorer(const Mirror& mirror, const model::Distribution& distribution);
  // For each sample's logits, from a classifier that every worker's platform loads. The prompt is
  // not read.
  Scorer(control::Pool& pool, const std::string& classifier, const spec::Placement& placement);

  Scoring submit(const spec::Group& group);

 private:
  control::WorkerGroup workers_;
  std::string call_;
  Json settings_;
  spec::Balancer balancer_{workers_.replicas()};
};

control::Calls scorer_calls(Host& host);

}  // namespace rollmesh::calls
