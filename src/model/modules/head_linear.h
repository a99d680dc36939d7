#pragma once

#include "model/forward_context.h"
#include "model/modules/module_context.h"

namespace rollmesh::model {

// Applies a column-parallel linear layer head by head, with any LoRA adapters. The layer's outputs
// must be divided by heads, and it must have no bias. Each head's own input is multiplied by some
// rows of that head's part of the weight, or by their transpose.
class HeadLinear {
 public:
  // This rank has `heads` heads. `rows` are counted within a head's part of the weight.
  HeadLinear(const schema::LinearSpec& spec, const ModuleContext& context, int64_t heads,
             Range rows, bool is_transposed);

  // `x` and the result are [tokens, heads, size].
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& context) const;
  // Adds to the weights' gradients, and returns the gradient of `x`.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& x) const;

 private:
  // A LoRA adapter's factors, in the order in which they are applied.
  struct Factors {
    kernels::Parameter first;
    kernels::Parameter second;
    float scale = 0;
  };

  // Both of these return views that are [heads, outputs, inputs]. All heads share LoRA's A, so that
  // has one head.
  [[nodiscard]] kernels::Parameter view_by_head(const kernels::Parameter& matrix) const;
  [[nodiscard]] Factors view_factors(const kernels::Parameter& a, const kernels::Parameter& b,
                                     float scale) const;

  [[nodiscard]] Tensor multiply(const Tensor& x, const Tensor& weight) const;
  [[nodiscard]] Tensor multiply_low_rank(const Tensor& x, const Factors& factors) const;
  [[nodiscard]] Tensor multiply_backward(const Tensor& dy, const Tensor& x,
                                         const kernels::Parameter& weight) const;

  const kernels::Kernels& kernels_;
  std::string module_;
  int64_t heads_;
  Range rows_;
  bool is_transposed_;
  kernels::Parameter weight_;
  std::optional<Factors> lora_;
};

}  // namespace rollmesh::model
