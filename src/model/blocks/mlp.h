#pragma once

#include "model/blocks/block.h"
#include "model/modules/linear.h"

namespace rollmesh::model {

// Computes a `schema::MlpSpec` for this rank's part of the intermediate features.
class Mlp final : public Block {
 public:
  Mlp(const schema::BlockKind& spec, const ModuleContext& context);

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const override;

 private:
  const schema::MlpSpec& spec_;
  Linear up_;
  Linear down_;
  kernels::ActivationOptions activation_;
  Range features_;  // this rank's
};

}  // namespace rollmesh::model
