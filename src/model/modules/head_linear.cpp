#include "model/modules/head_linear.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "model/modules/adapter.h"
#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

template <class View>
kernels::Parameter view_parameter(const kernels::Parameter& parameter, const View& view) {
  return {.value = view(parameter.value),
          .grad = parameter.grad.defined() ? view(parameter.grad) : Tensor()};
}

// For a weight that all heads share, the heads are treated as further tokens.
Tensor with_heads_of(const Tensor& weight, const Tensor& x) {
  return weight.size(0) == 1 ? x.flatten(0, 1).unsqueeze(1) : x;
}

}  // namespace

HeadLinear::HeadLinear(const schema::LinearSpec& spec, const ModuleContext& context, int64_t heads,
                       Range rows, bool is_transposed)
    : kernels_(context.kernels),
      module_(spec.module()),
      heads_(heads),
      rows_(rows),
      is_transposed_(is_transposed),
      weight_(view_by_head(context.find_param(module_, schema::ParamKind::weight))) {
  if (!context.find_param(module_, schema::ParamKind::lora_a).value.defined()) return;
  lora_ = view_factors(context.find_param(module_, schema::ParamKind::lora_a),
                       context.find_param(module_, schema::ParamKind::lora_b),
                       static_cast<float>(context.lora.scale));
}

kernels::Parameter HeadLinear::view_by_head(const kernels::Parameter& matrix) const {
  return view_parameter(matrix, [&](const Tensor& whole) {
    const Tensor part = whole.unflatten(0, {heads_, -1}).narrow(1, rows_.first, rows_.size);
    return is_transposed_ ? part.mT() : part;
  });
}

HeadLinear::Factors HeadLinear::view_factors(const kernels::Parameter& a,
                                             const kernels::Parameter& b, float scale) const {
  const kernels::Parameter shared = view_parameter(
      a, [&](const Tensor& whole) { return (is_transposed_ ? whole.t() : whole).unsqueeze(0); });
  if (is_transposed_) return {view_by_head(b), shared, scale};
  return {shared, view_by_head(b), scale};
}

Tensor HeadLinear::multiply(const Tensor& x, const Tensor& weight) const {
  return kernels_.head_linear(with_heads_of(weight, x), weight)
      .view({x.size(0), heads_, weight.size(1)});
}

Tensor HeadLinear::multiply_low_rank(const Tensor& x, const Factors& factors) const {
  return multiply(multiply(x, factors.first.value).mul_(factors.scale), factors.second.value);
}

Tensor HeadLinear::multiply_backward(const Tensor& dy, const Tensor& x,
                                     const kernels::Parameter& weight) const {
  if (weight.grad.defined()) {
    kernels_.add_head_linear_grad(with_heads_of(weight.value, dy), with_heads_of(weight.value, x),
                                  weight);
  }
  return multiply(dy, weight.value.mT());
}

Tensor HeadLinear::forward(const Tensor& x, const ForwardContext& context) const {
  Tensor y = multiply(x, weight_.value);
  if (lora_) y.add_(multiply_low_rank(x, *lora_));
  for (int64_t index = 0; index < std::ssize(context.adapted); ++index) {
    const auto& [rows, adapter] = context.adapted[index];
    const kernels::LowRank& lora = adapter->lora(module_).factors();
    const Factors factors = view_factors({lora.a}, {lora.b}, lora.scale);
    if (!context.adapted_rows.defined()) {
      rows_of(y, rows).add_(multiply_low_rank(rows_of(x, rows), factors));
      continue;
    }
    // In a graph, only the device knows the adapter's rows, so all rows are multiplied.
    const Tensor range = context.adapted_rows[index];
    const Tensor place = at::arange(x.size(0), range.options()).sub_(range[0]).view({-1, 1, 1});
    y = at::where(place.ge(0).logical_and_(place.lt(range[1])), y + multiply_low_rank(x, factors),
                  y);
  }
  return y;
}

Tensor HeadLinear::backward(const Tensor& dy, const Tensor& x) const {
  Tensor dx = multiply_backward(dy, x, weight_);
  if (!lora_) return dx;
  const Tensor low_rank = multiply(x, lora_->first.value).mul_(lora_->scale);
  const Tensor grad = multiply_backward(dy, low_rank, lora_->second).mul_(lora_->scale);
  return dx.add_(multiply_backward(grad, x, lora_->first));
}

}  // namespace rollmesh::model
