#include "model/modules/lora.h"

#include <ATen/ops/cat.h>

#include "model/modules/slices.h"

namespace rollmesh::model {

Lora::Lora(const schema::LinearSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels), scale_(static_cast<float>(context.lora.scale)) {
  const int64_t rank = context.lora.rank;
  if (rank == 0) return;
  a_ = {context.find_param(spec.module(), schema::ParamKind::lora_a)};
  const kernels::Parameter b = context.find_param(spec.module(), schema::ParamKind::lora_b);
  Range outputs;
  for (const int64_t width : spec.module_outputs(context.tp)) {
    outputs = {outputs.end(), width};
    bs_.push_back({{std::ssize(bs_) * rank, rank},
                   outputs,
                   {{.value = rows_of(b.value, outputs), .grad = rows_of(b.grad, outputs)}}});
  }
}

Lora Lora::narrow(Range inputs) const {
  Lora part = *this;
  if (!bs_.empty()) part.a_.weight = {columns_of(a_.weight.value, inputs)};
  return part;
}

Tensor Lora::apply_a(const Tensor& x) const { return kernels_.linear(x, a_, {}).mul_(scale_); }

void Lora::add_forward(const Tensor& x, const Tensor& y) const {
  if (bs_.empty()) return;
  const Tensor low_rank = apply_a(x);
  for (const auto& [inputs, outputs, params] : bs_)
    columns_of(y, outputs).add_(kernels_.linear(columns_of(low_rank, inputs), params, {}));
}

void Lora::add_backward(const Tensor& dy, const Tensor& x, const Tensor& dx) const {
  if (bs_.empty()) return;
  const Tensor low_rank = apply_a(x);
  std::vector<Tensor> grads;
  for (const auto& [inputs, outputs, params] : bs_) {
    grads.push_back(
        kernels_.linear_backward(columns_of(dy, outputs), columns_of(low_rank, inputs), params));
  }
  dx.add_(kernels_.linear_backward(at::cat(grads, 1).mul_(scale_), x, a_));
}

}  // namespace rollmesh::model
