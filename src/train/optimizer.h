#pragma once

#include <vector>

#include "model/decoder.h"
#include "train/schedule.h"

namespace rollmesh::train {

enum class Method { adamw, sgd };

struct Optimization {
  Method method = Method::adamw;
  Schedule schedule;
  double weight_decay = 0;
  double max_grad_norm = 0;  // 0 is off
};

// Updates a decoder's float32 master weights, in one pass over each.
class Optimizer {
 public:
  Optimizer(model::Decoder& decoder, const Optimization& settings);

  // Divides the gradient by `denominator`, clips it, applies it and clears it. Returns its norm
  // before clipping. If that is not finite, weights and moments stay as they were.
  double update(int64_t step, double denominator);

  [[nodiscard]] const Schedule& schedule() const { return settings_.schedule; }
  // Views of the moments, to save or to fill: "mean." or "square." and then a weight's name.
  [[nodiscard]] std::map<std::string, model::Tensor> tensors() const;

 private:
  [[nodiscard]] double gradient_norm() const;
  [[nodiscard]] kernels::Step make_step(int64_t step, double gradient_scale) const;

  model::Decoder& decoder_;
  Optimization settings_;
  std::vector<kernels::Moments> moments_;  // one per parameter
};

}  // namespace rollmesh::train
