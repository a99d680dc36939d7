#pragma once

#include "model/modules/module_context.h"

namespace rollmesh::model {

// The LoRA adapters of one fused linear layer. Neither the sampler nor the trainer merges them into
// the layer's weight, so the two round alike. Without LoRA, `add_forward` and `add_backward` do
// nothing.
class Lora {
 public:
  Lora(const schema::LinearSpec& spec, const ModuleContext& context);

  // Returns the adapters restricted to the input columns `inputs`, for a forward pass only.
  [[nodiscard]] Lora narrow(Range inputs) const;

  // Adds scale * B(A(x)) to `y`.
  void add_forward(const Tensor& x, const Tensor& y) const;
  // Adds to the adapters' gradients, and adds their part of the gradient of `x` to `dx`.
  void add_backward(const Tensor& dy, const Tensor& x, const Tensor& dx) const;

 private:
  // The B factor of one of the fused modules. The A factors of all of them form one matrix.
  struct FactorB {
    Range inputs;   // columns of A's output
    Range outputs;  // columns of the layer's output
    kernels::WeightAndBias params;
  };

  [[nodiscard]] Tensor apply_a(const Tensor& x) const;

  const kernels::Kernels& kernels_;
  kernels::WeightAndBias a_;
  std::vector<FactorB> bs_;
  float scale_;
};

}  // namespace rollmesh::model
