#pragma once

#include "model/heads/output_head.h"
#include "model/modules/norm.h"

namespace rollmesh::model {

// The head of a critic or a reward model: the final norm, and then a linear layer with one output.
// Every tp rank holds the weights of both, and computes the gradient for its share of the tokens.
class ScalarHead final : public OutputHead {
 public:
  explicit ScalarHead(const Model& model);

  [[nodiscard]] std::vector<HeadOutput> score(const Tensor& hidden,
                                              std::span<const ScoredToken> tokens,
                                              const HeadRequest& request) const override;
  [[nodiscard]] Tensor backward(const Tensor& hidden, std::span<const ScoredToken> tokens,
                                const LossGrad& loss_grad,
                                const HeadRequest& request) const override;

 private:
  [[nodiscard]] std::vector<float> project(const Tensor& normed) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_;
  Norm final_norm_;
  kernels::WeightAndBias projection_;
};

}  // namespace rollmesh::model
