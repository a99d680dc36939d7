#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

namespace rollmesh::kernels {

// Of softmax(logits / temperature), for logits [tokens, vocabulary]. It is plain ATen on every
// device: no sampler has to match it bit for bit.
struct Entropy {
  Entropy(const at::Tensor& logits, float temperature);

  at::Tensor values;  // [tokens]
  at::Tensor grads;   // each row's derivative by its logits
};

}  // namespace rollmesh::kernels
