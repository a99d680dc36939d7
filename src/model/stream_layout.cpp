#include "model/stream_layout.h"

#include <ATen/ops/cat.h>

namespace rollmesh::model {

at::Tensor StreamLayout::pass_on(const at::Tensor& residual, const at::Tensor& stream) const {
  if (!has_layer_inputs() || stream.size(1) == own_end_) return residual;
  return at::cat({residual, stream.slice(1, own_end_)}, 1);
}

at::Tensor StreamLayout::widen_grad(const at::Tensor& grad) const {
  const at::Tensor zeros = grad.new_zeros({1, 1}).expand({grad.size(0), own_end_ - hidden_});
  return at::cat({grad.slice(1, 0, hidden_), zeros, grad.slice(1, hidden_)}, 1);
}

}  // namespace rollmesh::model
