#include "model/modules/shared_expert.h"

#include "model/modules/activation.h"

namespace rollmesh::model {

SharedExpert::SharedExpert(const schema::SharedExpertSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      norms_(spec.input_norm, spec.output_norm, context),
      up_(spec.mlp.up_linear(), context),
      down_(spec.mlp.down_linear(), context),
      activation_(make_activation_options(spec.mlp.activation, spec.mlp.is_gated)) {
  if (const std::optional<schema::RouterSpec> gate = spec.gate_router())
    gate_.emplace(*gate, 1, context);
}

// The gate multiplies the input of the down projection, so that its gradient needs no output.
Tensor SharedExpert::forward(const Tensor& x, const ForwardContext& context,
                             std::span<Tensor> saved) const {
  saved[expanded] = up_.forward(norms_.before(x), context);
  const Tensor activated = kernels_.activate(saved[expanded], activation_);
  if (gate_) {
    saved[gate_logit] = gate_->logits(x);
    activated.mul_(gate_->route(saved[gate_logit]).weights);
  }
  const Tensor y = down_.forward(activated, context);
  if (norms_.has_output()) saved.back() = y;
  return norms_.after(y);
}

Tensor SharedExpert::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                              std::span<const Tensor> saved) const {
  const Tensor activated = kernels_.activate(saved[expanded], activation_);
  Tensor grad = norms_.after_backward(dy, saved.back());
  Tensor through_gate;
  if (gate_) {
    const kernels::Routes gate = gate_->route(saved[gate_logit]);
    grad = down_.backward(grad, activated * gate.weights, context);
    through_gate =
        gate_->backward((grad * activated).sum(1, true, at::kFloat), x, saved[gate_logit], gate);
    grad.mul_(gate.weights);
  } else {
    grad = down_.backward(grad, activated, context);
  }
  grad = kernels_.activate_backward(grad, saved[expanded], activation_);
  grad = norms_.before_backward(up_.backward(grad, norms_.before(x), context), x);
  return gate_ ? grad.add_(through_gate) : grad;
}

}  // namespace rollmesh::model
