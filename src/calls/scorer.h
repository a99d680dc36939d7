#pragma once

#include "calls/weight_replica.h"
#include "schema/parallel/token_balancer.h"

namespace rollmesh::calls {

// A group's scores, on their way. They can be taken once.
class PendingScores {
 public:
  explicit PendingScores(control::Future future) : future_(std::move(future)) {}

  schema::Scores get(const CancelCheck& check) { return future_.next(check).value.body; }
  // Waits at most that long.
  std::optional<schema::Scores> poll(Seconds timeout) {
    return future_.is_done(timeout) ? std::optional(get({})) : std::nullopt;
  }

 private:
  control::Future future_;
};

// Hands groups to a model's replicas without waiting, so that they all work at once.
class Scorer {
 public:
  // For each token's log-probability, or a scalar head's number before it.
  Scorer(const WeightReplica& mirror, const model::Distribution& distribution);
  // For each sample's logits, from a classifier that every worker's platform loads. The prompt is
  // not read.
  Scorer(control::WorkerPool& pool, const std::string& classifier,
         const schema::Placement& placement);

  PendingScores submit(const schema::Group& group);

 private:
  control::WorkerGroup workers_;
  std::string call_;
  Json settings_;
  schema::TokenBalancer balancer_{workers_.replicas()};
};

control::CommandHandlers scorer_handlers(WorkerState& host);

}  // namespace rollmesh::calls
