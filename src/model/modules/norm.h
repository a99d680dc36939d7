#pragma once

#include <optional>

#include "model/modules/module_context.h"

namespace rollmesh::model {

// RMS norm or layer norm over the last dimension. A norm of width 0 is the identity, for a model
// whose final norm transformers has already applied.
class Norm {
 public:
  // Pass `feeds_matmul` if only matmuls read the norm's output.
  Norm(const schema::NormSpec& spec, const ModuleContext& context, bool feeds_matmul = true)
      : kernels_(context.kernels),
        layer_{context.find_weight_and_bias(spec.module),
               {.centered = spec.is_layer_norm,
                .epsilon = static_cast<float>(spec.epsilon),
                .weight_offset = spec.weight_offset,
                .may_round = feeds_matmul && context.bfloat16}},
        is_identity_(spec.width == 0) {
    if (spec.module.empty() && !is_identity_)
      layer_.params.weight.value = kernels_.empty({spec.width}, at::kFloat).fill_(1);
  }

  // For kernels that fuse the norm with other operations.
  [[nodiscard]] const kernels::NormLayer& layer() const { return layer_; }
  // Stops `backward` from adding to the gradients of the weights.
  void freeze() { layer_.params.weight.grad = layer_.params.bias.grad = Tensor(); }

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    return is_identity_ ? x : kernels_.norm(x, layer_.params, layer_.options);
  }
  // Returns the gradient of `x`, plus `skip` if that is defined.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x, const Tensor& skip = {}) const {
    if (is_identity_) return skip.defined() ? skip + dy : dy.to(at::kFloat);
    return kernels_.norm_backward(dy, x, layer_.params, layer_.options, skip);
  }

 private:
  const kernels::Kernels& kernels_;
  kernels::NormLayer layer_;
  bool is_identity_;
};

// A norm that only some models have: of attention's heads, or around a block.
inline std::optional<Norm> make_optional_norm(const std::optional<schema::NormSpec>& spec,
                                              const ModuleContext& context,
                                              bool feeds_matmul = false) {
  return spec ? std::optional(Norm(*spec, context, feeds_matmul)) : std::nullopt;
}

}  // namespace rollmesh::model
