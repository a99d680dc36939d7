#include "model/blocks/residual_block.h"

namespace rollmesh::model {

ResidualBlock::ResidualBlock(const schema::BlockSpec& spec, const ModuleContext& context,
                             std::unique_ptr<Block> block)
    : kernels_(context.kernels),
      tp_group_(context.tp_group),
      footprint_(spec.footprint(context.tp)),
      residual_index_(footprint_.activations.size() - (spec.output_norm ? 2 : 1)),
      input_norm_(make_optional_norm(spec.input_norm, context, /*feeds_matmul=*/true)),
      block_(std::move(block)),
      output_norm_(make_optional_norm(spec.output_norm, context)),
      output_scale_(static_cast<float>(spec.output_scale)) {
  // The output norm follows the all-reduce, so every tp rank would compute the whole gradient of
  // its weight. The ranks' gradients of a replicated weight are summed, so only rank 0 adds to it.
  if (output_norm_ && context.tp.index > 0) output_norm_->freeze();
  if (spec.residual_scale)
    residual_scale_ = context.find_param(*spec.residual_scale, schema::ParamKind::tensor).value;
}

kernels::NormedResidual ResidualBlock::forward(const kernels::NormedResidual& input,
                                               const ForwardContext& context,
                                               BlockActivations& activations,
                                               const ResidualBlock* next) const {
  if (!residual_scale_.defined()) return add_branch(input, context, activations, next);
  return {add_branch(input, context, activations, nullptr).residual.mul_(residual_scale_)};
}

kernels::NormedResidual ResidualBlock::add_branch(const kernels::NormedResidual& input,
                                                  const ForwardContext& context,
                                                  BlockActivations& activations,
                                                  const ResidualBlock* next) const {
  const Tensor& residual = input.residual;
  activations.tensors.resize(footprint_.activations.size());
  activations.tensors[residual_index_] = residual;
  const Tensor x = input.normed.defined() ? input.normed : normalize(residual);
  // The block's last matmul adds the residual at no cost.
  if (!output_norm_ && output_scale_ == 1)
    return {block_->forward(x, residual, context, activations)};
  const Tensor output = block_->forward(x, {}, context, activations);
  if (output_norm_) activations.tensors.back() = output;
  if (!output_norm_ || output_scale_ != 1) {
    // Adding with a factor would fuse the two steps for only some of a tensor's values.
    const Tensor branch = output_norm_ ? output_norm_->forward(output) : output.to(at::kFloat);
    return {branch.mul(output_scale_).add_(residual)};
  }
  const bool norms_next = next != nullptr && next->input_norm_;
  return kernels_.add_norm(output, output_norm_->layer(), residual,
                           norms_next ? &next->input_norm_->layer() : nullptr);
}

Tensor ResidualBlock::backward(const Tensor& output_grad, const ForwardContext& context,
                               const BlockActivations& activations,
                               const BlockState& state_grads) const {
  const Tensor& residual = activations.tensors[residual_index_];
  const Tensor dy = residual_scale_.defined() ? output_grad * residual_scale_ : output_grad;
  Tensor grad = output_scale_ == 1 ? dy : dy * output_scale_;
  if (output_norm_) grad = output_norm_->backward(grad, activations.tensors.back());
  grad = block_->backward(grad, normalize(residual), context, activations, state_grads);
  // The norm's backward pass is linear, so the ranks' partial gradients can be all-reduced after
  // it. Only rank 0 adds the gradient of the residual connection, so that the sum counts it once.
  const Tensor skip = tp_group_.rank() == 0 ? dy : Tensor();
  if (input_norm_) {
    grad = input_norm_->backward(grad, residual, skip);
  } else if (skip.defined()) {
    grad = grad + skip;
  }
  return tp_group_.all_reduce(grad.to(at::kFloat));
}

void ResidualBlock::restore(const ForwardContext& context, BlockActivations& activations) const {
  if (block_->restore(context, activations) || activations.state.empty()) return;
  BlockActivations scratch = {.state = activations.state};
  std::ignore = forward(activations.tensors[residual_index_], context, scratch);
}

void ResidualBlock::drop_unsaved(BlockActivations& activations) const {
  activations.layer_input.reset();
  for (std::size_t index = 0; index < activations.tensors.size(); ++index) {
    if (!footprint_.activations[index].is_saved) activations.tensors[index].reset();
  }
}

}  // namespace rollmesh::model
