#include "model/blocks/mlp.h"

#include "model/modules/activation.h"
#include "model/modules/copies.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

using schema::MlpSpec;

Mlp::Mlp(const schema::BlockKind& spec, const ModuleContext& context)
    : Block(spec, context),
      spec_(std::get<MlpSpec>(spec)),
      up_(spec_.up_linear(), context),
      down_(spec_.down_linear(), context),
      activation_(make_activation_options(spec_.activation, spec_.is_gated)),
      features_(schema::SplitDim::features(spec_.intermediate).values(context.tp)) {}

Tensor Mlp::forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                    BlockActivations& activations) const {
  Tensor& expanded = activations.tensors[MlpSpec::expanded] = up_.forward(x, context);
  if (spec_.gates_per_layer_input) {
    const Tensor input = columns_of(activations.layer_input, features_).to(expanded.dtype());
    expanded = concatenate(kernels(), {expanded, input}, 1);
  }
  return down_.forward(kernels().activate(expanded, activation_), context, skip);
}

Tensor Mlp::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                     const BlockActivations& activations, const BlockState& /*state_grads*/) const {
  const Tensor& expanded = activations.tensors[MlpSpec::expanded];
  Tensor grad = down_.backward(dy, kernels().activate(expanded, activation_), context);
  grad = kernels().activate_backward(grad, expanded, activation_);
  if (spec_.gates_per_layer_input) {
    columns_of(activations.layer_input, features_).copy_(grad.slice(1, features_.size));
    grad = grad.slice(1, 0, features_.size);
  }
  return up_.backward(grad, x, context);
}

}  // namespace rollmesh::model
