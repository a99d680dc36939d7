#include "kernels/entropy.h"

#include <ATen/ops/linalg_vecdot.h>

namespace rollmesh::kernels {

Entropy::Entropy(const at::Tensor& logits, float temperature) {
  // Log-probabilities are clamped so that a masked token (-infinity) does not give 0 * infinity.
  // The clamp changes nothing else, since exp(-200) is already 0 in float32.
  constexpr float min_log_prob = -200;
  const at::Tensor log_probs =
      (logits.to(at::kFloat) / temperature).log_softmax(-1).clamp_min_(min_log_prob);
  const at::Tensor probs = log_probs.exp();
  values = -at::linalg_vecdot(probs, log_probs);
  grads = log_probs.add_(values.unsqueeze(1)).mul_(probs).div_(-temperature);
}

}  // namespace rollmesh::kernels
