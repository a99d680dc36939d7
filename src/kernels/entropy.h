#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

namespace rollmesh::kernels {

// The entropy of softmax(logits / temperature) and its gradient, for logits [tokens, vocabulary].
// This is plain ATen on every device, because no value from generation has to match it bit for bit.
struct Entropy {
  Entropy(const at::Tensor& logits, float temperature);

  at::Tensor values;  // [tokens]
  at::Tensor grads;   // [tokens, vocabulary]: each entropy's gradient with respect to its logits
};

}  // namespace rollmesh::kernels
