#pragma once

#include "calls/score_queue.h"
#include "calls/weight_replica.h"
#include "train/loss.h"

namespace rollmesh::calls {

// A future for what a `Scorer` computes for one group. The result can be taken only once.
class PendingScores {
 public:
  PendingScores(std::shared_ptr<ScoreQueue> queue, const schema::Group& group)
      : queue_(std::move(queue)), handle_(queue_->add(group)) {}

  // Makes sure that the group's pass does not wait for more groups.
  void start() { queue_->start(handle_); }
  // Each of these three goes with one way of making the `Scorer`.
  schema::Scores get(const CancelCheck& check);
  train::LossStats get_loss(const CancelCheck& check);
  schema::ResultRef get_teacher_states(const CancelCheck& check);
  // Returns nullopt if the scores are not ready within `timeout`.
  std::optional<schema::Scores> poll(Seconds timeout);

 private:
  std::shared_ptr<ScoreQueue> queue_;
  ScoreQueue::Handle handle_;
};

// Runs forward-only passes over groups, for a reference, a critic, a teacher or a reward model.
// `submit` does not wait, so all replicas work at once. `ScoreQueue` says when a group's pass
// starts.
class Scorer {
 public:
  // Scores each completion token with its log-probability or, for a model with a scalar head, with
  // the value at the position before it. Without `gathers`, no group waits for others to share its
  // pass.
  Scorer(const WeightReplica& replica, const model::Distribution& distribution,
         bool gathers = true);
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

  PendingScores submit(const schema::Group& group) { return {queue_, group}; }
  // Starts the passes that are waiting for more groups.
  void flush() { queue_->flush(); }
  std::vector<PendingScores> submit_all(const std::vector<schema::Group>& groups);

 private:
  Scorer(const WeightReplica& replica, std::string command, Json arguments, bool gathers = true);

  std::shared_ptr<ScoreQueue> queue_;
};

control::CommandHandlers scorer_handlers(WorkerState& state, train::MakeLoss make_loss);

}  // namespace rollmesh::calls
