#pragma once

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <vector>

#include "kernels/kernels.h"

namespace rollmesh::kernels::reference {

// The float32 gradients of `forward(inputs)`, by autograd, so that a reference backward pass cannot
// drift from its forward pass.
template <class Forward>
std::vector<Tensor> differentiate(const Tensor& dy, std::vector<Tensor> inputs,
                                  const Forward& forward) {
  const c10::AutoGradMode record(true);
  for (Tensor& input : inputs) input = input.detach().to(at::kFloat).requires_grad_();
  const Tensor y = forward(inputs);
  return torch::autograd::grad({y}, inputs, {dy.to(y.scalar_type())});
}

}  // namespace rollmesh::kernels::reference
