#include "train/optimizer.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

#include "train/host_update.h"

namespace rollmesh::train {
namespace {

constexpr double clip_epsilon = 1e-6;  // as in torch's clip_grad_norm_

// The multiplier of a bucket's learning rate. Under LoRA with no modules that train whole, a
// language model's only weights outside its layers are the rows of trainable tokens. An AdamW step
// moves such a token's logit in proportion to the hidden size, so a narrow model gets a higher rate
// for those rows.
float rate_factor(const schema::ModelSpec& spec, const model::Bucket& bucket,
                  OptimizerKind method) {
  constexpr float base_hidden_size = 2048;
  constexpr float max_factor = 4;
  const bool holds_tokens = spec.has_lora() && spec.lora.trained_modules.empty() &&
                            !spec.scalar_head && bucket.layer == schema::no_layer;
  if (!holds_tokens || method != OptimizerKind::adamw) return 1;
  return std::clamp(base_hidden_size / static_cast<float>(spec.hidden()), 1.0F, max_factor);
}

std::map<int64_t, schema::ParamSlices> find_partly_decayed(const model::Model& model) {
  const std::vector<schema::ParamSpec> params = schema::list_params(model.spec());
  const schema::ParamSlices slices = model.weights().owned_slices();
  std::map<int64_t, schema::ParamSlices> buckets;
  for (const schema::ParamSlice& slice : slices) {
    if (params[slice.param].is_norm_or_bias()) buckets.try_emplace(slice.tensor);
  }
  for (const schema::ParamSlice& slice : slices) {
    if (buckets.contains(slice.tensor) && !params[slice.param].is_norm_or_bias())
      buckets[slice.tensor].push_back(slice);
  }
  return buckets;
}

}  // namespace

Optimizer::Optimizer(model::Model& model, const OptimizerConfig& config)
    : model_(model), config_(config) {
  if (!config.decays_norms_and_biases) partly_decayed_ = find_partly_decayed(model);
  // As in ZeRO, a data-parallel rank has moments only for the shard of a bucket that it owns.
  for (const model::Bucket& bucket : model.weights().buckets()) {
    const auto zeros = [&] { return model.weights().allocate_state(bucket.own.master.numel()); };
    moments_.push_back(config.method == OptimizerKind::adamw
                           ? kernels::AdamMoments{zeros(), zeros()}
                           : kernels::AdamMoments{});
  }
}

std::vector<model::Tensor> Optimizer::moment_tensors(
    model::Tensor kernels::AdamMoments::* moment) const {
  std::vector<model::Tensor> tensors;
  for (const kernels::AdamMoments& moments : moments_) tensors.push_back(moments.*moment);
  return tensors;
}

double Optimizer::sum_squares() const {
  std::vector<model::Tensor> sums;
  double on_host = 0;
  model_.kernels().with_thread_team([&] {
    for (const model::Tensor& grad : model_.weights().distinct_grads()) {
      if (grad.device().type() != model_.kernels().device().type()) {
        on_host += model_.weights().host()->kernels().sum_squares(grad).item<double>();
      } else {
        sums.push_back(model_.kernels().sum_squares(grad));
      }
    }
  });
  return on_host + (sums.empty() ? 0 : at::stack(sums).sum().item<double>());
}

bool Optimizer::has_starting_weights() const {
  return config_.schedule.peak == 0 || model_.weights().version() == no_op_updates_;
}

kernels::OptimizerStep Optimizer::make_step(int64_t step, double gradient_scale) const {
  const double rate = config_.schedule.rate(step);
  const auto updates = static_cast<double>(model_.weights().version() + 1);
  const auto bias_correction = [&](double beta) {
    return config_.method == OptimizerKind::adamw ? 1 - std::pow(beta, updates) : 1;
  };
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .decay_factor = static_cast<float>(1 - (rate * config_.weight_decay)),
          .step_size = static_cast<float>(rate / bias_correction(config_.beta1)),
          .one_minus_beta1 = static_cast<float>(1 - config_.beta1),
          .one_minus_beta2 = static_cast<float>(1 - config_.beta2),
          .denominator_scale = static_cast<float>(1 / std::sqrt(bias_correction(config_.beta2))),
          .epsilon = static_cast<float>(config_.epsilon)};
}

double Optimizer::update(int64_t step, double denominator, double squares) {
  const std::vector<model::Bucket>& buckets = model_.weights().buckets();
  if (denominator == 0) return 0;  // no token counted, so momentum must not move the weights
  double scale = 1 / denominator;
  const double norm = std::sqrt(squares) * scale;
  if (!std::isfinite(norm)) {
    for (const model::Bucket& bucket : buckets) bucket.own.grad.zero_();
    return norm;
  }
  if (config_.max_grad_norm > 0)
    scale *= std::min(1.0, config_.max_grad_norm / (norm + clip_epsilon));

  has_had_gradient_ = has_had_gradient_ || norm > 0;
  const bool moves =
      config_.schedule.rate(step) > 0 && (has_had_gradient_ || config_.weight_decay > 0);
  if (!moves && has_starting_weights()) ++no_op_updates_;
  const kernels::OptimizerStep base_step = make_step(step, scale);
  const std::vector<model::Tensor> masters = model_.weights().owned();
  const auto update_bucket = [&](std::size_t index) {
    if (buckets[index].is_frozen) return;
    kernels::OptimizerStep own = base_step;
    own.step_size *= rate_factor(model_.spec(), buckets[index], config_.method);
    if (const auto found = partly_decayed_.find(static_cast<int64_t>(index));
        found != partly_decayed_.end()) {
      for (const schema::ParamSlice& slice : found->second)
        model::view_slice(masters, slice).mul_(own.decay_factor);
      own.decay_factor = 1;
    }
    if (const kernels::HostMemory* host = model_.weights().host()) {
      update_on_host(*host, buckets[index].own, moments_[index], own);
    } else {
      model_.kernels().optimizer_step(buckets[index].own, moments_[index], own);
    }
  };
  model_.kernels().with_thread_team([&] { model_.weights().update(update_bucket); });
  return norm;
}

}  // namespace rollmesh::train
