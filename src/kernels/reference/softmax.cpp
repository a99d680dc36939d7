#include <limits>

#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::reference {
namespace {

Tensor tempered(const Tensor& logits, float temperature) {
  return logits.to(at::kFloat) / temperature;
}

}  // namespace

void Kernels::truncate(const Tensor& logits, float temperature, Truncation truncation) const {
  constexpr float left_out = -std::numeric_limits<float>::infinity();
  auto [sorted, ids] = logits.sort(/*stable=*/std::optional(true), -1, /*descending=*/true);
  if (truncation.top_k > 0) sorted.slice(-1, truncation.top_k).fill_(left_out);
  if (truncation.top_p < 1) {
    const Tensor probs = tempered(sorted, temperature).softmax(-1);
    sorted.masked_fill_(probs.cumsum(-1, at::kDouble) - probs >= truncation.top_p, left_out);
  }
  logits.scatter_(-1, ids, sorted);
}

Tensor Kernels::sample(const Tensor& logits, float temperature, const Tensor& uniforms) const {
  const Tensor probs = tempered(logits, temperature).softmax(-1);
  const Tensor cumulative = probs.cumsum(-1, at::kDouble);
  const Tensor target = uniforms.unsqueeze(1) * cumulative.slice(-1, -1);
  // A parallel sum is not monotonic in its last bit, so an impossible id is ruled out by name.
  return (cumulative > target).logical_and(probs > 0).to(at::kByte).argmax(-1);
}

Tensor Kernels::log_probs(const Tensor& logits, float temperature, const Tensor& ids) const {
  return tempered(logits, temperature).log_softmax(-1).gather(-1, ids.unsqueeze(1)).squeeze(1);
}

Tensor Kernels::log_probs_backward(const Tensor& dy, const Tensor& logits, float temperature,
                                   const Tensor& ids) const {
  const Tensor slope = dy.unsqueeze(1) / temperature;
  return tempered(logits, temperature)
      .softmax(-1)
      .mul_(-slope)
      .scatter_add_(-1, ids.unsqueeze(1), slope);
}

}  // namespace rollmesh::kernels::reference
