#pragma once

#include <optional>

#include "model/modules/module_context.h"

namespace rollmesh::model {

// RMS norm or layer norm over the last dimension.
class Norm {
 public:
  Norm(const schema::NormSpec& spec, const ModuleContext& context)
      : kernels_(context.kernels),
        params_(context.find_weight_and_bias(spec.module)),
        options_{.centered = spec.is_layer_norm, .epsilon = static_cast<float>(spec.epsilon)},
        weight_offset_(spec.weight_offset) {}

  // Stops `backward` from adding to the gradients of the weights.
  void freeze() { params_.weight.grad = params_.bias.grad = Tensor(); }

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    return kernels_.norm(x, with_offset(), options_);
  }
  // Returns the gradient of `x`, plus `skip` if that is defined.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const Tensor& skip = {}) const {
    return kernels_.norm_backward(dy, x, with_offset(), options_, skip);
  }

 private:
  // Returns the parameters with `NormSpec::weight_offset` added to the weight. The offset is added
  // on each use, because updates change the weight. It has no effect on the weight's gradient.
  [[nodiscard]] kernels::WeightAndBias with_offset() const {
    kernels::WeightAndBias params = params_;
    if (weight_offset_ != 0) params.weight.value = params.weight.value + weight_offset_;
    return params;
  }

  const kernels::Kernels& kernels_;
  kernels::WeightAndBias params_;
  kernels::NormOptions options_;
  float weight_offset_;
};

inline std::optional<Norm> make_optional_norm(const std::optional<schema::NormSpec>& spec,
                                              const ModuleContext& context) {
  return spec ? std::optional(Norm(*spec, context)) : std::nullopt;
}

}  // namespace rollmesh::model
