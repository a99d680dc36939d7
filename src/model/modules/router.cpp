#include "model/modules/router.h"

#include <cmath>

namespace rollmesh::model {
namespace {

kernels::Parameter find_optional_vector(const std::optional<std::string>& name,
                                        const ModuleContext& context) {
  return name ? context.find_param(*name, schema::ParamKind::tensor) : kernels::Parameter();
}

double inverse_root_width(const Tensor& x) { return 1 / std::sqrt(real(x.size(1))); }

}  // namespace

Router::Router(const schema::RouterSpec& spec, int64_t top_k, const ModuleContext& context)
    : kernels_(context.kernels),
      norm_{{find_optional_vector(spec.norm_gain, context)},
            {.epsilon = static_cast<float>(spec.norm_epsilon)}},
      linear_(context.find_weight_and_bias(spec.module)),
      layer_{{.top_k = top_k,
              .is_sigmoid = spec.is_sigmoid,
              .renormalizes = spec.renormalizes,
              .scale = static_cast<float>(spec.scale),
              .groups = spec.groups,
              .top_groups = spec.top_groups},
             find_optional_vector(spec.selection_bias, context).value,
             find_optional_vector(spec.expert_scales, context)} {}

Tensor Router::normalize(const Tensor& x) const {
  if (!has_norm()) return x;
  return kernels_.norm(x, norm_.params, norm_.options).mul_(inverse_root_width(x));
}

Tensor Router::logits(const Tensor& x) const {
  return kernels_.linear(normalize(x), linear_, {}).to(at::kFloat);
}

Tensor Router::backward(const Tensor& dy, const Tensor& x, const Tensor& logits,
                        const kernels::Routes& routes, const Tensor& logit_grad) const {
  Tensor grad = kernels_.route_backward(dy, logits, routes.choices, layer_);
  if (logit_grad.defined()) grad.add_(logit_grad);
  grad = kernels_.linear_backward(grad, normalize(x), linear_);
  if (!has_norm()) return grad;
  return kernels_.norm_backward(grad.mul_(inverse_root_width(x)), x, norm_.params, norm_.options,
                                {});
}

}  // namespace rollmesh::model
