#include "model/modules/lora.h"

#include <ATen/ops/cat.h>

#include "kernels/row_blocks.h"
#include "model/modules/slices.h"

namespace rollmesh::model {

Lora::Lora(const schema::LinearSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels) {
  const int64_t rank = context.lora.rank;
  a_ = {context.find_param(spec.module(), schema::ParamKind::lora_a)};
  if (!a_.weight.value.defined()) return;
  const kernels::Parameter b = context.find_param(spec.module(), schema::ParamKind::lora_b);
  factors_ = {a_.weight.value, b.value, spec.module_outputs(context.tp),
              static_cast<float>(context.lora.scale)};
  Range outputs;
  for (const int64_t width : factors_.widths) {
    outputs = {outputs.end(), width};
    bs_.push_back({{std::ssize(bs_) * rank, rank},
                   outputs,
                   {{.value = rows_of(b.value, outputs), .grad = rows_of(b.grad, outputs)}}});
  }
  if (context.lora.dropout == 0) return;
  const auto* split = std::get_if<schema::SplitInputs>(&spec.split());
  dropout_.emplace(
      kernels_, spec.module(),
      split != nullptr ? split->dim.values(context.tp) : Range{0, spec.shape({}).inputs},
      context.lora.dropout);
}

Tensor Lora::forward(const Tensor& x, const ForwardContext& context) const {
  const Tensor low_rank = kernels_.linear(drop(x, context), a_, {}) * scale(context);
  std::vector<Tensor> outputs;
  for (const FactorB& b : bs_)
    outputs.push_back(kernels_.linear(columns_of(low_rank, b.inputs), b.params, {}));
  return at::cat(outputs, 1);
}

void Lora::add_backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                        const Tensor& dx) const {
  if (bs_.empty()) return;
  const Tensor input = drop(x, context);
  const Tensor low_rank = kernels_.linear(input, a_, {}).mul_(scale(context));
  std::vector<Tensor> grads;
  for (const auto& [inputs, outputs, params] : bs_) {
    grads.push_back(
        kernels_.linear_backward(columns_of(dy, outputs), columns_of(low_rank, inputs), params));
  }
  kernels::for_each_row_block(
      [](const Tensor& sum, const Tensor& rows) { sum.add_(rows); }, dx,
      drop(kernels_.linear_backward(at::cat(grads, 1).mul_(scale(context)), input, a_), context));
}

}  // namespace rollmesh::model
