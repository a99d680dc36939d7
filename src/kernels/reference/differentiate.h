#pragma once

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <vector>

#include "kernels/kernels.h"

namespace rollmesh::kernels::reference {

// Returns the float32 gradient of each input, given the gradient `dy` of `forward(inputs)`. It runs
// `forward` again under autograd, so a reference backward pass always agrees with its forward pass.
template <class Forward>
std::vector<Tensor> differentiate(const Tensor& dy, std::vector<Tensor> inputs,
                                  const Forward& forward) {
  const c10::AutoGradMode enable_grad(true);
  for (Tensor& input : inputs) input = input.detach().to(at::kFloat).requires_grad_();
  const Tensor y = forward(inputs);
  return torch::autograd::grad({y}, inputs, {dy.to(y.scalar_type())});
}

}  // namespace rollmesh::kernels::reference
