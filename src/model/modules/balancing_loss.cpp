#include "model/modules/balancing_loss.h"

#include <ATen/ops/log_sigmoid.h>

#include <numeric>

namespace rollmesh::model {

using kernels::Tensor;

BalancingLoss::BalancingLoss(const kernels::Kernels& kernels, const ExpertCounts& counts,
                             double weight)
    : sum_(kernels.empty({}, at::kDouble).zero_()) {
  for (const auto& [module, layer] : counts) {
    const double choices = real(std::reduce(layer.begin(), layer.end()));
    const double scale =
        weight * real(std::ssize(layer)) / real(std::ssize(counts)) / (choices * choices);
    std::vector<float> grads;
    for (const int64_t count : layer) grads.push_back(static_cast<float>(scale * real(count)));
    probability_grads_[module] = kernels.upload(grads);
  }
}

Tensor BalancingLoss::add(const std::string& module, const Tensor& logits,
                          const kernels::RouterOptions& router) {
  // The constructor divided by the square of the choices, and the formula by that of the tokens.
  const Tensor grads = probability_grads_.at(module) * (router.top_k * router.top_k);
  // Dividing sigmoids by their sum is a softmax of their logarithms, which cannot give 0 / 0.
  const Tensor probabilities = (router.is_sigmoid ? at::log_sigmoid(logits) : logits).softmax(1);
  const Tensor terms = (probabilities * grads).sum(1, true);
  sum_.add_(terms.sum(at::kDouble));
  const Tensor grad = probabilities * (grads - terms);
  return router.is_sigmoid ? grad * logits.neg().sigmoid() : grad;
}

}  // namespace rollmesh::model
