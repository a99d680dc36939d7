#include "model/blocks/mlp.h"

#include <numbers>

namespace rollmesh::model {
namespace {

using schema::MlpSpec;

kernels::ActivationOptions make_activation_options(const MlpSpec& spec) {
  if (spec.activation == schema::ActivationFunction::silu) return {.gated = spec.is_gated};
  // The kernels compute x * sigmoid(linear * x + cubic * x^3). The tanh form of GELU is x *
  // sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {.linear = static_cast<float>(linear),
          .cubic = static_cast<float>(0.044715 * linear),
          .gated = spec.is_gated};
}

}  // namespace

Mlp::Mlp(const schema::BlockKind& spec, const ModuleContext& context)
    : Block(spec, context),
      spec_(std::get<MlpSpec>(spec)),
      up_(spec_.up_linear(), context),
      down_(spec_.down_linear(), context),
      activation_(make_activation_options(spec_)) {}

Tensor Mlp::forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                    BlockActivations& activations) const {
  const Tensor& expanded = activations.tensors[MlpSpec::expanded] = up_.forward(x, context);
  return down_.forward(kernels().activate(expanded, activation_), context, skip);
}

Tensor Mlp::backward(const Tensor& dy, const Tensor& x, const ForwardContext& /*context*/,
                     const BlockActivations& activations, const BlockState& /*state_grads*/) const {
  const Tensor& expanded = activations.tensors[MlpSpec::expanded];
  Tensor grad = down_.backward(dy, kernels().activate(expanded, activation_));
  grad = kernels().activate_backward(grad, expanded, activation_);
  return up_.backward(grad, x);
}

}  // namespace rollmesh::model
