#include "train/optimizer.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

namespace rollmesh::train {
namespace {

constexpr double beta1 = 0.9;
constexpr double beta2 = 0.999;
constexpr float adam_epsilon = 1e-8F;
constexpr double clip_epsilon = 1e-6;  // as in torch's clip_grad_norm_

// Under LoRA, a language model's only weights outside its layers are the rows of trainable tokens.
// An AdamW step moves such a token's logit in proportion to the model's width, so a narrow model's
// rows take longer steps.
float rate_factor(const schema::ModelSpec& model, const model::Bucket& bucket,
                  OptimizerKind method) {
  constexpr float wide = 2048;
  constexpr float most = 4;
  const bool holds_tokens =
      model.has_lora() && !model.scalar_head && bucket.layer == schema::no_layer;
  if (!holds_tokens || method != OptimizerKind::adamw) return 1;
  return std::clamp(wide / static_cast<float>(model.hidden()), 1.0F, most);
}

}  // namespace

Optimizer::Optimizer(model::Model& decoder, const OptimizerConfig& settings)
    : decoder_(decoder), settings_(settings) {
  for (const model::Bucket& bucket : decoder.weights().buckets()) {
    const auto zeros = [&] {
      return decoder.kernels().empty(bucket.own.master.sizes(), at::kFloat).zero_();
    };
    moments_.push_back(settings.method == OptimizerKind::adamw
                           ? kernels::AdamMoments{zeros(), zeros()}
                           : kernels::AdamMoments{});
  }
}

std::vector<model::Tensor> Optimizer::slices(model::Tensor kernels::AdamMoments::* moment) const {
  std::vector<model::Tensor> tensors;
  for (const kernels::AdamMoments& moments : moments_) tensors.push_back(moments.*moment);
  return tensors;
}

double Optimizer::sum_squares() const {
  std::vector<model::Tensor> sums;
  for (const model::Tensor& grad : decoder_.weights().distinct_grads()) {
    sums.push_back(decoder_.kernels().sum_squares(grad));
  }
  return sums.empty() ? 0 : at::stack(sums).sum().item<double>();
}

bool Optimizer::has_starting_weights() const {
  return settings_.schedule.peak == 0 || decoder_.weights().version() == idle_updates_;
}

kernels::OptimizerStep Optimizer::make_step(int64_t step, double gradient_scale) const {
  const double rate = settings_.schedule.rate(step);
  const auto updates = static_cast<double>(decoder_.weights().version() + 1);
  const auto bias = [&](double beta) {
    return settings_.method == OptimizerKind::adamw ? 1 - std::pow(beta, updates) : 1;
  };
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .decay = static_cast<float>(1 - (rate * settings_.weight_decay)),
          .rate = static_cast<float>(rate / bias(beta1)),
          .mean_weight = static_cast<float>(1 - beta1),
          .square_weight = static_cast<float>(1 - beta2),
          .square_scale = static_cast<float>(1 / std::sqrt(bias(beta2))),
          .epsilon = adam_epsilon};
}

double Optimizer::update(int64_t step, double denominator, double squares) {
  const std::vector<model::Bucket>& buckets = decoder_.weights().buckets();
  if (denominator == 0) return 0;  // nothing was scored, so momentum must not move the weights
  double scale = 1 / denominator;
  const double norm = std::sqrt(squares) * scale;
  if (!std::isfinite(norm)) {
    for (const model::Bucket& bucket : buckets) bucket.own.grad.zero_();
    return norm;
  }
  if (settings_.max_grad_norm > 0)
    scale *= std::min(1.0, settings_.max_grad_norm / (norm + clip_epsilon));

  if (norm == 0 && settings_.weight_decay == 0 && has_starting_weights()) ++idle_updates_;
  const kernels::OptimizerStep change = make_step(step, scale);
  decoder_.weights().update([&](std::size_t index) {
    kernels::OptimizerStep own = change;
    own.rate *= rate_factor(decoder_.spec(), buckets[index], settings_.method);
    decoder_.kernels().optimizer_step(buckets[index].own, moments_[index], own);
  });
  return norm;
}

}  // namespace rollmesh::train
