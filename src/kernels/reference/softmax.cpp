#include <limits>

#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::reference {
namespace {

Tensor scale_by_temperature(const Tensor& logits, float temperature) {
  return logits.to(at::kFloat) / temperature;
}

}  // namespace

void Kernels::apply_top_k_top_p(const Tensor& logits, float temperature,
                                Truncation truncation) const {
  constexpr float masked_logit = -std::numeric_limits<float>::infinity();
  auto [sorted, ids] = logits.sort(/*stable=*/std::optional(true), -1, /*descending=*/true);
  if (truncation.top_k > 0) sorted.slice(-1, truncation.top_k).fill_(masked_logit);
  if (truncation.top_p < 1) {
    const Tensor probs = scale_by_temperature(sorted, temperature).softmax(-1);
    sorted.masked_fill_(probs.cumsum(-1, at::kDouble) - probs >= truncation.top_p, masked_logit);
  }
  logits.scatter_(-1, ids, sorted);
}

Tensor Kernels::sample(const Tensor& logits, float temperature, const Tensor& uniforms) const {
  const Tensor probs = scale_by_temperature(logits, temperature).softmax(-1);
  const Tensor cumulative = probs.cumsum(-1, at::kDouble);
  const Tensor target = uniforms.unsqueeze(1) * cumulative.slice(-1, -1);
  // A parallel cumsum may rise by a rounding error at a token of probability 0, so such tokens are
  // excluded explicitly.
  return (cumulative > target).logical_and(probs > 0).to(at::kByte).argmax(-1);
}

Tensor Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids) const {
  return scale_by_temperature(logits, temperature)
      .log_softmax(-1)
      .gather(-1, ids.unsqueeze(1))
      .squeeze(1);
}

Tensor Kernels::log_probs_backward(const Tensor& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids) const {
  const Tensor scaled_grad = dy.unsqueeze(1) / temperature;
  return scale_by_temperature(logits, temperature)
      .softmax(-1)
      .mul_(-scaled_grad)
      .scatter_add_(-1, ids.unsqueeze(1), scaled_grad);
}

}  // namespace rollmesh::kernels::reference
