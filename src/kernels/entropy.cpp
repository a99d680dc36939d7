#include "kernels/entropy.h"

#include <ATen/ops/linalg_vecdot.h>

namespace rollmesh::kernels {

Entropy::Entropy(const at::Tensor& logits, float temperature) {
  // Below this a probability is 0 in float32, and an impossible id must not give 0 * infinity.
  constexpr float lowest = -200;
  const at::Tensor log_probs =
      (logits.to(at::kFloat) / temperature).log_softmax(-1).clamp_min_(lowest);
  const at::Tensor probs = log_probs.exp();
  values = -at::linalg_vecdot(probs, log_probs);
  grads = log_probs.add_(values.unsqueeze(1)).mul_(probs).div_(-temperature);
}

}  // namespace rollmesh::kernels
