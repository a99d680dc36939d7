#pragma once

#include <memory>
#include <span>
#include <vector>

#include "calls/distributed_model.h"
#include "schema/parallel/token_balancer.h"
#include "train/loss.h"

namespace rollmesh::calls {

// Every worker makes the loss anew, from its description.
using MakeLoss = std::unique_ptr<train::Loss> (*)(const Json& description);

// Adds up one model's gradient on its workers, and applies it.
class ModelTrainer {
 public:
  ModelTrainer(DistributedModel& model, const model::Distribution& distribution, const Json& loss,
               MakeLoss make_loss);

  // It does not wait. The order of the groups decides the order of the sums.
  void add(const schema::Group& group);

  // Gives samples their `old_log_probs` or `old_values`: those whose part in the loss is at least
  // `least`, in the groups that the present weights drew or valued and that have none yet. They
  // round as in an update on the same groups. On exact kernels it does nothing.
  void score(std::span<schema::Group* const> groups, train::Participation least,
             const CancelCheck& check);
  // Has the next update do the same for the groups that are added to it, in this order, at no cost.
  // They must stay where they are until then.
  void score_in_update(std::vector<schema::Group*> groups) {
    scored_in_update_ = std::move(groups);
  }

  // Applies the gradient of the groups that were added, and returns each trainer's metrics. They
  // work at once. `check` is not called after a weight has changed, so all are updated or none.
  static std::vector<schema::Metrics> update(std::span<ModelTrainer> trainers, int64_t step,
                                             const CancelCheck& check);

  [[nodiscard]] const DistributedModel& model() const { return *model_; }
  // Whether the kernels are.
  [[nodiscard]] bool is_exact() const { return is_exact_; }
  // Whether no update has changed a weight yet.
  [[nodiscard]] bool is_starting_model() const { return is_starting_model_; }
  // By worker, since the last call.
  std::map<int64_t, double> take_seconds() { return std::exchange(seconds_, {}); }

 private:
  std::vector<control::Response> await(control::Future future, const CancelCheck& check);
  void await_additions(const CancelCheck& check);
  void send(const std::string& call, int64_t replica, const schema::Group& group, int64_t number);
  [[nodiscard]] bool needs_scores(const schema::Group& group) const;
  void store_scores(const Json& scores, std::span<schema::Group* const> groups) const;
  [[nodiscard]] control::Future reduce(const CancelCheck& check);
  [[nodiscard]] Json gather_sums(control::Future reduction, int64_t step, const CancelCheck& check);
  [[nodiscard]] schema::Metrics finish(control::Future change, int64_t step);

  DistributedModel* model_;
  std::unique_ptr<const train::Loss> loss_;
  bool is_exact_ = false;
  bool is_starting_model_ = false;
  std::map<int64_t, double> seconds_;
  // Of the current update:
  schema::TokenBalancer balancer_;
  int64_t added_ = 0;  // groups
  std::vector<control::Future> additions_;
  std::vector<schema::Group*> scored_in_update_;
  train::LossStats sums_;
};

control::CommandHandlers trainer_handlers(WorkerState& host, MakeLoss make_loss);

}  // namespace rollmesh::calls
