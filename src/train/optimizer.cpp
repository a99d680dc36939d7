#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

namespace rollmesh::train {
namespace {

constexpr double beta1 = 0.9;
constexpr double beta2 = 0.999;
constexpr float adam_epsilon = 1e-8F;
constexpr double clip_epsilon = 1e-6;  // as in torch's clip_grad_norm_

}  // namespace

Optimizer::Optimizer(model::Decoder& decoder, const Optimization& settings)
    : decoder_(decoder), settings_(settings) {
  for (const kernels::Parameter& parameter : decoder.weights().parameters()) {
    const auto zeros = [&] {
      return decoder.kernels().empty(parameter.master.sizes(), at::kFloat).zero_();
    };
    moments_.push_back(settings.method == Method::adamw ? kernels::Moments{zeros(), zeros()}
                                                        : kernels::Moments{});
  }
}

std::map<std::string, model::Tensor> Optimizer::tensors() const {
  std::map<std::string, model::Tensor> tensors;
  if (settings_.method == Method::sgd) return tensors;
  for (const auto& [prefix, field] :
       {std::pair{"mean.", &kernels::Moments::mean}, {"square.", &kernels::Moments::square}}) {
    std::vector<model::Tensor> wholes;
    for (const kernels::Moments& moments : moments_) wholes.push_back(moments.*field);
    for (const auto& [name, view] : decoder_.weights().named(wholes)) tensors[prefix + name] = view;
  }
  return tensors;
}

double Optimizer::gradient_norm() const {
  std::vector<model::Tensor> sums;
  for (const kernels::Parameter& parameter : decoder_.weights().parameters()) {
    sums.push_back(decoder_.kernels().sum_squares(parameter.grad));
  }
  return std::sqrt(at::stack(sums).sum().item<double>());
}

kernels::Step Optimizer::make_step(int64_t step, double gradient_scale) const {
  const double rate = settings_.schedule.rate(step);
  const auto updates = static_cast<double>(decoder_.weights().version());
  const auto bias = [&](double beta) {
    return settings_.method == Method::adamw ? 1 - std::pow(beta, updates) : 1;
  };
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .decay = static_cast<float>(1 - (rate * settings_.weight_decay)),
          .rate = static_cast<float>(rate / bias(beta1)),
          .mean_weight = static_cast<float>(1 - beta1),
          .square_weight = static_cast<float>(1 - beta2),
          .square_scale = static_cast<float>(1 / std::sqrt(bias(beta2))),
          .epsilon = adam_epsilon};
}

double Optimizer::update(int64_t step, double denominator) {
  const std::vector<kernels::Parameter>& parameters = decoder_.weights().parameters();
  if (denominator == 0) return 0;  // nothing was scored, so momentum must not move the weights
  double scale = 1 / denominator;
  const double norm = gradient_norm() * scale;
  if (!std::isfinite(norm)) {
    for (const kernels::Parameter& parameter : parameters) parameter.grad.zero_();
    return norm;
  }
  if (settings_.max_grad_norm > 0)
    scale *= std::min(1.0, settings_.max_grad_norm / (norm + clip_epsilon));

  decoder_.weights().count_update();
  const kernels::Step change = make_step(step, scale);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    decoder_.kernels().optimize(parameters[index], moments_[index], change);
  }
  return norm;
}

}  // namespace rollmesh::train
