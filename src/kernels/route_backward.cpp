#include <ATen/ops/zeros_like.h>

#include "kernels/kernels.h"

namespace rollmesh::kernels {

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is called as every operation
// is
Tensor Kernels::route_backward(const Tensor& dy, const Tensor& logits, const Tensor& choices,
                               const RouterLayer& router) const {
  const RouterOptions& options = router.options;
  const Tensor chosen = choices.to(at::kLong);
  // A token's choices are distinct, so no two values go to one place.
  const auto spread = [&](const Tensor& values) {
    return at::zeros_like(logits).scatter_(1, chosen, values);
  };
  const Tensor scores = options.is_sigmoid ? logits.sigmoid() : logits.softmax(1);
  Tensor shares = scores.gather(1, chosen);
  if (options.renormalizes) shares = shares / (shares.sum(1, true) + router_epsilon);

  // From here on, `grad` is the gradient of the logarithms of the shares, and then of the scores.
  Tensor grad = dy * shares * options.scale;
  if (const Parameter& scales = router.expert_scales; scales.value.defined()) {
    if (scales.grad.defined()) scales.grad.add_(spread(grad).sum(0));
    grad = grad * scales.value.expand_as(logits).gather(1, chosen);
  }
  if (options.renormalizes) grad = grad - shares * grad.sum(1, true);
  if (options.is_sigmoid) return spread(grad) * (1 - scores);
  return options.renormalizes ? spread(grad) : spread(grad) - scores * grad.sum(1, true);
}

}  // namespace rollmesh::kernels
