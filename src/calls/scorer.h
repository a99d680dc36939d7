#pragma once

#include "calls/weight_replica.h"
#include "schema/parallel/token_balancer.h"
#include "train/loss.h"

namespace rollmesh::calls {

class ScoreCommand;

// A future for what a `Scorer` computes for one group. The result can be taken only once.
class PendingScores {
 public:
  PendingScores(std::shared_ptr<ScoreCommand> command, int64_t slot)
      : command_(std::move(command)), slot_(slot) {}

  // Each of these three goes with one way of making the `Scorer`.
  schema::Scores get(const CancelCheck& check);
  train::LossStats get_loss(const CancelCheck& check);
  schema::ResultRef get_teacher_states(const CancelCheck& check);
  // Returns nullopt if the scores are not ready within `timeout`.
  std::optional<schema::Scores> poll(Seconds timeout);

 private:
  std::shared_ptr<ScoreCommand> command_;
  int64_t slot_;
};

// Runs forward-only passes over groups, for a reference, a critic, a teacher or a reward model.
// `submit` picks the replica with the fewest tokens so far and does not wait, so all replicas work
// at once.
//
// The replicas of an ep group must run their passes together. They start when each has a group, or
// as soon as anyone waits for the scores of one.
class Scorer {
 public:
  // Scores each completion token with its log-probability or, for a model with a scalar head, with
  // the value at the position before it.
  Scorer(const WeightReplica& replica, const model::Distribution& distribution);
  // Scores each sample with the logits of a classifier that every worker loads through
  // `WorkerHooks::open_classifier`. The classifier sees only the sample's tokens, not the prompt's.
  Scorer(control::WorkerPool& pool, const std::string& classifier,
         const schema::Placement& placement);

  // Evaluates the loss that `loss` describes on each group. `teacher_head` is as in
  // `ModelTrainer`.
  static Scorer for_loss(const WeightReplica& replica, const model::Distribution& distribution,
                         const Json& loss, const DistributedModel* teacher_head);
  // Computes each group's `teacher_states`, which stay on the worker that computed them.
  static Scorer for_teacher(const WeightReplica& replica);

  PendingScores submit(const schema::Group& group);
  std::vector<PendingScores> submit_all(const std::vector<schema::Group>& groups);

 private:
  control::WorkerGroup workers_;
  std::string command_name_;
  Json arguments_;
  schema::TokenBalancer balancer_{workers_.replicas() / workers_.mesh().shape.ep};
  std::weak_ptr<ScoreCommand> newest_;
};

control::CommandHandlers scorer_handlers(WorkerState& state, train::MakeLoss make_loss);

}  // namespace rollmesh::calls
