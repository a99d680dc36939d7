#pragma once

#include <memory>
#include <span>
#include <vector>

#include "calls/distributed_model.h"
#include "model/modules/expert_load.h"
#include "schema/parallel/token_balancer.h"
#include "train/loss.h"

namespace rollmesh::calls {

// The controller's side of training one model: it sends groups to the data-parallel replicas, which
// accumulate gradients, and then runs the optimiser step.
class ModelTrainer {
 public:
  // A loss with a divergence needs `teacher_head`: `schema::head_of` the teacher, placed on the
  // model's last stage.
  ModelTrainer(DistributedModel& model, const model::Distribution& distribution, const Json& loss,
               train::MakeLoss make_loss, const DistributedModel* teacher_head = nullptr);

  // Sends a group to the replica with the fewest tokens so far, for its forward and backward
  // passes, and returns without waiting. The order of the calls fixes the order in which gradients
  // are summed.
  void add(const schema::Group& group);

  // Fills `old_log_probs` or `old_values` with the trainer's own forward pass, which rounds as an
  // update on the same groups would. It covers the samples with at least `min_participation` in the
  // loss, in groups that the current weights sampled or valued and that are not scored yet. It does
  // nothing on exact (batch-invariant) kernels, where the trainer would get the same bits.
  void score(std::span<schema::Group* const> groups, train::Participation min_participation,
             const CancelCheck& check);
  // Makes the next update fill `old_log_probs` or `old_values` in `groups`, from its own forward
  // pass and so at no extra cost. `groups` must list the groups in the order in which they are
  // added, and they must stay at their addresses until that update.
  void score_in_update(std::vector<schema::Group*> groups) {
    scored_in_update_ = std::move(groups);
  }

  // Runs the optimiser step of all trainers concurrently, on the groups that were added, and
  // returns each trainer's metrics. `check` is never called after a weight has changed, so a
  // cancellation updates either all models or none.
  static std::vector<schema::Metrics> update(std::span<ModelTrainer> trainers, int64_t step,
                                             const CancelCheck& check);

  [[nodiscard]] const DistributedModel& model() const { return *model_; }
  // Whether the workers' kernels are batch-invariant. See `kernels::Kernels::is_exact`.
  [[nodiscard]] bool is_exact() const { return is_exact_; }
  // Whether the weights are the reference's: they started as those, and no update has changed them.
  [[nodiscard]] bool has_reference_weights() const {
    return has_starting_weights_ && !loss_->has_other_reference();
  }
  // Returns the seconds that each worker has spent on this trainer's commands, by rank, and resets
  // them.
  std::map<int64_t, double> take_seconds() { return std::exchange(seconds_, {}); }

 private:
  // Waits for the responses, and adds their durations to `seconds_`.
  std::vector<control::Response> await(control::Future future, const CancelCheck& check);
  void await_sends(const CancelCheck& check);
  // Sends a group to a replica without waiting. `number` identifies the group in the scores that
  // the workers return.
  void send(const std::string& command_name, int64_t replica, const schema::Group& group,
            int64_t number);
  [[nodiscard]] bool needs_scores(const schema::Group& group) const;
  void store_scores(const Json& scores, std::span<schema::Group* const> groups) const;
  // The number that an update's loss and gradient are divided by, given the workers' sum.
  [[nodiscard]] double final_denominator(double sum) const;
  // Counts the routes of the added groups, and returns what the workers build the balancing loss
  // from.
  [[nodiscard]] Json prepare_balancing_loss(const CancelCheck& check);
  // `reduce`, `gather_stats` and `finish_update` are the phases of `update`. `gather_stats` returns
  // the arguments of the optimiser step.
  [[nodiscard]] control::Future reduce(const CancelCheck& check);
  [[nodiscard]] Json gather_stats(control::Future reduction, int64_t step,
                                  const CancelCheck& check);
  [[nodiscard]] schema::Metrics finish_update(control::Future optimizer_step, int64_t step);

  DistributedModel* model_;
  std::unique_ptr<const train::Loss> loss_;
  bool is_exact_ = false;
  bool has_starting_weights_ = false;
  std::map<int64_t, double> seconds_;
  // The state of the current update:
  schema::TokenBalancer balancer_;
  int64_t groups_added_ = 0;
  std::vector<control::Future> pending_sends_;
  std::vector<schema::Group*> scored_in_update_;
  train::LossStats stats_;
  model::ExpertCounts expert_counts_;
};

control::CommandHandlers trainer_handlers(WorkerState& state, train::MakeLoss make_loss);

}  // namespace rollmesh::calls
