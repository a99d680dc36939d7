#pragma once

#include "model/modules/expert_load.h"

namespace rollmesh::model {

// The experts' load-balancing loss over all tokens of one update. docs/reference/maths.md has the
// formula. Once the update's routes are counted, the loss is linear in each token's router
// probabilities, so it does not depend on how the tokens are divided among passes and workers.
class BalancingLoss {
 public:
  // `counts` are those of the whole update, in every layer. The loss is multiplied by `weight`.
  BalancingLoss(const kernels::Kernels& kernels, const ExpertCounts& counts, double weight);

  // Adds the terms of some tokens in the layer of `module`, and returns the gradient of their
  // router logits.
  [[nodiscard]] kernels::Tensor add(const std::string& module, const kernels::Tensor& logits,
                                    const kernels::RouterOptions& router);
  // The sum of the terms that were added.
  [[nodiscard]] double value() const { return sum_.item<double>(); }

 private:
  // By module, the loss's derivative with respect to a token's probability of each expert, for a
  // router that makes one choice.
  std::map<std::string, kernels::Tensor> probability_grads_;
  kernels::Tensor sum_;
};

}  // namespace rollmesh::model
