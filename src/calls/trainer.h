#pragma once

#include <memory>
#include <span>
#include <vector>

#include "calls/hosted_model.h"
#include "spec/balancer.h"
#include "train/loss.h"

namespace rollmesh::calls {

// Every worker makes the loss anew, from its description.
using MakeLoss = std::unique_ptr<train::Loss> (*)(const Json& description);

// Adds up one model's gradient on its workers, and applies it.
class Trainer {
 public:
  Trainer(HostedModel& model, const model::Distribution& distribution, const Json& loss,
          MakeLoss make_loss);

  // It does not wait. The order of the groups decides the order of the sums.
  void add(const spec::Group& group);

  // Applies the gradient of the groups that were added, and returns each trainer's metrics. They
  // work at once. `check` is not called after a weight has changed, so all are updated or none.
  static std::vector<spec::Metrics> update(std::span<Trainer> trainers, int64_t step,
                                           const Check& check);

  [[nodiscard]] const HostedModel& model() const { return *model_; }
  // By worker, since the last call.
  std::map<int64_t, double> take_seconds() { return std::exchange(seconds_, {}); }

 private:
  std::vector<control::Answer> await(control::Future future, const Check& check);
  [[nodiscard]] control::Future reduce(const Check& check);
  [[nodiscard]] Json gather_sums(control::Future reduction, int64_t step, const Check& check);
  [[nodiscard]] spec::Metrics finish(control::Future change, int64_t step);

  HostedModel* model_;
  std::unique_ptr<const train::Loss> loss_;
  std::map<int64_t, double> seconds_;
  // Of the current update:
  spec::Balancer balancer_;
  std::vector<control::Future> additions_;
  train::Sums sums_;
};

control::Calls trainer_calls(Host& host, MakeLoss make_loss);

}  // namespace rollmesh::calls
