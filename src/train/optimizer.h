#pragma once

#include <map>
#include <vector>

#include "model/model.h"
#include "train/lr_schedule.h"

namespace rollmesh::train {

enum class OptimizerKind { adamw, sgd };

struct OptimizerConfig {
  OptimizerKind method = OptimizerKind::adamw;
  LrSchedule schedule;
  double weight_decay = 0;
  double max_grad_norm = 0;  // 0 turns gradient clipping off
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool decays_norms_and_biases = true;
};

// AdamW or SGD on the float32 master weights that this replica owns. It holds moments for those
// weights only (ZeRO-1).
class Optimizer {
 public:
  Optimizer(model::Model& model, const OptimizerConfig& config);

  // This worker's part of the squared gradient norm. The gradient must already be reduced over dp.
  [[nodiscard]] double sum_squares() const;
  // Divides the gradient by `denominator`, clips it, applies it and clears it. All workers must
  // call this, with `squares` as the total of their `sum_squares`. Returns the gradient norm before
  // clipping. If `denominator` is 0 or the norm is not finite, the weights and moments stay as they
  // were.
  double update(int64_t step, double denominator, double squares);

  // Whether no update has changed the weights yet, because the learning rate or every gradient was
  // 0. Weights resumed from a checkpoint count as changed, unless the learning rate is 0.
  [[nodiscard]] bool has_starting_weights() const;

  // Returns one of Adam's two moments, as a tensor per bucket. With SGD the tensors are undefined.
  [[nodiscard]] std::vector<model::Tensor> moment_tensors(
      model::Tensor kernels::AdamMoments::* moment) const;

 private:
  [[nodiscard]] kernels::OptimizerStep make_step(int64_t step, double gradient_scale) const;

  model::Model& model_;
  OptimizerConfig config_;
  std::vector<kernels::AdamMoments> moments_;  // one per bucket
  // For each bucket that has weights which are exempt from weight decay, the slices that are not.
  std::map<int64_t, schema::ParamSlices> partly_decayed_;
  int64_t no_op_updates_ = 0;  // how many of the first updates had no effect
  bool has_had_gradient_ = false;
};

}  // namespace rollmesh::train
