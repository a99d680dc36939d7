#include "model/linear.h"

#include <ATen/ops/cat.h>

namespace rollmesh::model {
namespace {

Tensor columns_of(const Tensor& matrix, Range range) {
  return matrix.narrow(1, range.first, range.size);
}

Tensor rows_of(const Tensor& matrix, Range range) {
  return matrix.defined() ? matrix.narrow(0, range.first, range.size) : matrix;
}

}  // namespace

Linear::Linear(const schema::ModelSpec& model, const kernels::Kernels& kernels, const Weights& base,
               const Weights& own, schema::Role role, int64_t layer)
    : kernels_(kernels),
      matrix_(base.at(role, layer)),
      down_{own.find(role, layer, schema::Form::down)},
      scale_(static_cast<float>(model.lora_scale)) {
  if (model.lora_rank == 0) return;
  const kernels::Parameter up = own.find(role, layer, schema::Form::up);
  const int64_t modules = down_.weight.value.size(0) / model.lora_rank;
  std::vector<int64_t> widths(modules, up.value.size(0) / modules);
  if (role == schema::Role::qkv && modules > 1) {
    widths = {model.query_width(), model.kv_width(), model.kv_width()};
  }
  Range outputs;
  for (const int64_t width : widths) {
    outputs = {outputs.end(), width};
    ups_.push_back({{std::ssize(ups_) * model.lora_rank, model.lora_rank},
                    outputs,
                    {{.value = rows_of(up.value, outputs), .grad = rows_of(up.grad, outputs)}}});
  }
}

Linear Linear::narrow(Range inputs) const {
  Linear part = *this;
  part.matrix_.weight = {columns_of(matrix_.weight.value, inputs)};
  if (inputs.first > 0) part.matrix_.bias = {};
  if (!ups_.empty()) part.down_.weight = {columns_of(down_.weight.value, inputs)};
  return part;
}

Tensor Linear::go_down(const Tensor& x) const { return kernels_.linear(x, down_, {}).mul_(scale_); }

Tensor Linear::forward(const Tensor& x, const Tensor& skip) const {
  Tensor y = kernels_.linear(x, matrix_, skip);
  adapt(x, y);
  return y;
}

void Linear::adapt(const Tensor& x, const Tensor& y) const {
  if (ups_.empty()) return;
  const Tensor low = go_down(x);
  for (const auto& [inputs, outputs, matrix] : ups_) {
    columns_of(y, outputs).add_(kernels_.linear(columns_of(low, inputs), matrix, {}));
  }
}

Tensor Linear::backward(const Tensor& dy, const Tensor& x) const {
  Tensor dx = kernels_.linear_backward(dy, x, matrix_);
  if (ups_.empty()) return dx;
  const Tensor low = go_down(x);
  std::vector<Tensor> grads;
  for (const auto& [inputs, outputs, matrix] : ups_) {
    grads.push_back(
        kernels_.linear_backward(columns_of(dy, outputs), columns_of(low, inputs), matrix));
  }
  return dx.add_(kernels_.linear_backward(at::cat(grads, 1).mul_(scale_), x, down_));
}

}  // namespace rollmesh::model
