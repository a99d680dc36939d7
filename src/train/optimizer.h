#pragma once

#include <vector>

#include "model/model.h"
#include "train/lr_schedule.h"

namespace rollmesh::train {

enum class OptimizerKind { adamw, sgd };

struct OptimizerConfig {
  OptimizerKind method = OptimizerKind::adamw;
  LrSchedule schedule;
  double weight_decay = 0;
  double max_grad_norm = 0;  // 0 is off
};

// Updates the float32 master weights that a replica owns, in one pass over each. It holds moments
// for those alone.
class Optimizer {
 public:
  Optimizer(model::Model& decoder, const OptimizerConfig& settings);

  // This worker's part of the gradient's squared norm, once it is reduced.
  [[nodiscard]] double sum_squares() const;
  // All workers call it, with the sum of those.
  // Divides the gradient by `denominator`, clips it, applies it and clears it. Returns its norm
  // before clipping. If that is not finite, weights and moments stay as they were.
  double update(int64_t step, double denominator, double squares);

  // Whether no update has had any effect yet: the rate is 0, or so were all gradients. Weights that
  // were loaded after some updates count as changed, unless the rate is 0.
  [[nodiscard]] bool has_starting_weights() const;

  // One of the moments, with a tensor per bucket.
  [[nodiscard]] std::vector<model::Tensor> slices(
      model::Tensor kernels::AdamMoments::* moment) const;

 private:
  [[nodiscard]] kernels::OptimizerStep make_step(int64_t step, double gradient_scale) const;

  model::Model& decoder_;
  OptimizerConfig settings_;
  std::vector<kernels::AdamMoments> moments_;  // one per bucket
  int64_t idle_updates_ = 0;                   // how many of the first updates had no effect
};

}  // namespace rollmesh::train
