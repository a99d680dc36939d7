#pragma once

#include "model/weights.h"

namespace rollmesh::model {

// One of a layer's matrices, and with LoRA its adapters. Those are never merged into it, so a
// sampler and a trainer round alike.
class Linear {
 public:
  // `model` is the shard's. Without LoRA, `base` and `own` are the same.
  Linear(const schema::ModelSpec& model, const kernels::Kernels& kernels, const Weights& base,
         const Weights& own, schema::Role role, int64_t layer);

  // For `forward` on those inputs alone. The first has the bias.
  [[nodiscard]] Linear narrow(Range inputs) const;

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip = {}) const;
  // Adds the adapters' part to `y`.
  void adapt(const Tensor& x, const Tensor& y) const;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x) const;

 private:
  // The adapter of one of the stacked modules.
  struct Up {
    Range inputs;
    Range outputs;
    kernels::WeightAndBias matrix;
  };

  [[nodiscard]] Tensor go_down(const Tensor& x) const;

  const kernels::Kernels& kernels_;
  kernels::WeightAndBias matrix_;
  kernels::WeightAndBias down_;
  std::vector<Up> ups_;
  float scale_;
};

}  // namespace rollmesh::model
