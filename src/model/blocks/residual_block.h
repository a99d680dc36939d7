#pragma once

#include <optional>

#include "model/blocks/block.h"
#include "model/modules/norm.h"

namespace rollmesh::model {

// A block with its norms and its residual connection: x + output_scale *
// output_norm(block(input_norm(x))). Every rank of the tp group holds the same residual stream, and
// the same gradient of it.
class ResidualBlock {
 public:
  // `block` computes `spec.kind`.
  ResidualBlock(const schema::BlockSpec& spec, const ModuleContext& context,
                std::unique_ptr<Block> block);

  [[nodiscard]] const schema::BlockFootprint& footprint() const { return footprint_; }

  // Returns the residual stream after the block, and fills in `activations.tensors`. The caller
  // must have set `activations.state`.
  [[nodiscard]] Tensor forward(const Tensor& residual, const ForwardContext& context,
                               BlockActivations& activations) const {
    return forward({residual}, context, activations, nullptr).residual;
  }
  // The same, for inference. A block that has an output norm also computes the input norm of the
  // `next` block, if there is one, which saves a GPU a launch.
  [[nodiscard]] kernels::NormedResidual forward(const kernels::NormedResidual& input,
                                                const ForwardContext& context,
                                                BlockActivations& activations,
                                                const ResidualBlock* next) const;
  // Returns the gradient of the residual stream before the block. See `Block::backward`.
  [[nodiscard]] Tensor backward(const Tensor& output_grad, const ForwardContext& context,
                                const BlockActivations& activations,
                                const BlockState& state_grads) const;
  // Completes activations that were read from the activation cache, and writes the tokens' state.
  void restore(const ForwardContext& context, BlockActivations& activations) const;
  void join_forward(const ForwardContext& context) const { block_->join_forward(context); }
  void join_backward() const { block_->join_backward(); }
  // Frees the tensors that the backward pass does not read.
  void drop_unsaved(BlockActivations& activations) const;

 private:
  // The forward pass up to `residual_scale_`.
  [[nodiscard]] kernels::NormedResidual add_branch(const kernels::NormedResidual& input,
                                                   const ForwardContext& context,
                                                   BlockActivations& activations,
                                                   const ResidualBlock* next) const;
  [[nodiscard]] Tensor normalize(const Tensor& residual) const {
    return input_norm_ ? input_norm_->forward(residual) : residual;
  }

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& tp_group_;
  schema::BlockFootprint footprint_;
  std::size_t residual_index_;  // where the activations keep the incoming residual stream
  std::optional<Norm> input_norm_;
  std::unique_ptr<Block> block_;
  std::optional<Norm> output_norm_;  // its input is the last activation
  float output_scale_;
  Tensor residual_scale_;  // optional
};

}  // namespace rollmesh::model
