#include "model/modules/expert_bank.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/row_blocks.h"
#include "model/modules/activation.h"
#include "model/modules/adapter.h"
#include "model/modules/block_padding.h"
#include "model/modules/slices.h"

namespace rollmesh::model {
namespace {

// Views a stacked weight and its gradient as [experts, rows, columns].
kernels::Parameter view_by_expert(const kernels::Parameter& param, int64_t rows, int64_t columns) {
  return param.map(
      [&](const Tensor& tensor, int64_t unit) { return tensor.view({-1, rows, columns / unit}); });
}

kernels::ActivationOptions make_expert_activation(const schema::ExpertsSpec& spec) {
  if (!spec.clamped) return make_activation_options(spec.activation, /*is_gated=*/true);
  return {.linear = static_cast<float>(spec.clamped->alpha),
          .gated = true,
          .limit = static_cast<float>(spec.clamped->limit)};
}

// The part of a layer that reads the input columns `chunk`. Only the first chunk adds the bias.
kernels::ExpertWeights narrow_inputs(kernels::ExpertWeights weights, Range chunk,
                                     const BlockPadding& padding) {
  weights.weight = weights.weight.narrow_inputs(padding.columns());
  weights.lora_a = weights.lora_a.narrow_inputs(chunk);
  weights.lora_a.value = padding.pad(weights.lora_a.value);
  if (chunk.first > 0) weights.bias.reset();
  return weights;
}

}  // namespace

kernels::ExpertWeights find_expert_weights(const schema::LinearSpec& spec,
                                           const ModuleContext& context) {
  const schema::MatmulShape shape = spec.shape(context.tp);
  const auto find = [&](schema::ParamKind kind, int64_t rows, int64_t columns) {
    return view_by_expert(context.find_param(spec.module(), kind), rows, columns);
  };
  const Tensor bias = find(schema::ParamKind::bias, shape.outputs, 1).value;
  // A rank may hold more columns of a quantised weight than it has inputs.
  const kernels::Parameter weight = context.find_param(spec.module(), schema::ParamKind::weight);
  return {
      view_by_expert(weight, shape.outputs, weight.is_quantized() ? weight.inputs() : shape.inputs),
      bias.defined() ? bias.squeeze(2) : bias,
      find(schema::ParamKind::lora_a, context.lora.rank, shape.inputs),
      find(schema::ParamKind::lora_b, shape.outputs, context.lora.rank),
      static_cast<float>(context.lora.scale)};
}

ExpertBank::Projection::Projection(const schema::LinearSpec& spec, const ModuleContext& context)
    : module(spec.module()),
      weights(find_expert_weights(spec, context)),
      bias{view_by_expert(context.find_param(module, schema::ParamKind::bias),
                          spec.shape(context.tp).outputs, 1)} {}

ExpertBank::ExpertBank(const schema::ExpertsSpec& spec, const ModuleContext& context)
    : kernels_(context.kernels),
      up_(spec.up_linear(), context),
      down_(spec.down_linear(), context),
      activation_(make_expert_activation(spec)),
      features_(spec.features().values(context.tp)),
      reduction_chunks_(spec.features().reduction_chunks(context.tp, context.matched_tp_sizes)) {
  for (int64_t rank = 0; rank < context.tp.size; ++rank) {
    chunk_counts_.push_back(std::ssize(
        spec.features().reduction_chunks({rank, context.tp.size}, context.matched_tp_sizes)));
  }
}

kernels::ExpertGroups ExpertBank::group(const Tensor& choices) const {
  return kernels_.group_by_expert(choices, up_.weights.weight.value.size(0));
}

// The choices of one adapter's tokens are spread over the experts' groups. Each adapter therefore
// multiplies all choices by its A, and zeroes the other tokens' results before its B.
void ExpertBank::add_served(const Projection& projection, const Tensor& x, const Tensor& y,
                            const kernels::ExpertGroups& groups,
                            const ServedAdapters& served) const {
  for (int64_t index = 0; index < std::ssize(served.adapted); ++index) {
    const auto& [own_rows, adapter] = served.adapted[index];
    const kernels::ExpertWeights& lora = adapter->expert_weights(projection.module);
    if (lora.rank() == 0) continue;
    const Tensor rows = served.device_rows.defined() ? served.device_rows[index]
                                                     : kernels_.upload_ranges({&own_rows, 1})[0];
    const Tensor places = at::arange(groups.choices() / served.slots, rows.options()) - rows[0];
    const Tensor low_rank = kernels_.grouped_linear(x, groups, {lora.lora_a}).mul_(lora.lora_scale);
    low_rank.view({places.size(0), -1})
        .masked_fill_(places.lt(0).logical_or(places.ge(rows[1])).unsqueeze(1), 0);
    y.add_(kernels_.grouped_linear(low_rank, groups, {lora.lora_b}));
  }
}

Tensor ExpertBank::expand(const Tensor& x, const kernels::ExpertGroups& groups,
                          const ServedAdapters& served) const {
  Tensor expanded = kernels_.grouped_linear(x, groups, up_.weights);
  add_served(up_, x, expanded, groups, served);
  return expanded;
}

std::vector<Tensor> ExpertBank::contract(const Tensor& expanded,
                                         const kernels::ExpertGroups& groups,
                                         const ServedAdapters& served) const {
  TORCH_CHECK(served.adapted.empty() || reduction_chunks_.size() == 1,
              "per-request adapters cannot be combined with matched_tp_sizes");
  const Tensor activated = kernels_.activate(expanded, activation_);
  std::vector<Tensor> terms;
  for (const Range chunk : reduction_chunks_) {
    const BlockPadding padding(down_.weights.weight, features_, chunk);
    terms.push_back(kernels_.grouped_linear(padding.pad(columns_of(activated, chunk)), groups,
                                            narrow_inputs(down_.weights, chunk, padding)));
  }
  add_served(down_, activated, terms.front(), groups, served);
  return terms;
}

Tensor ExpertBank::down_backward(const Tensor& dy, const Tensor& x,
                                 const kernels::ExpertGroups& groups) const {
  const Range all = {0, features_.size};
  const BlockPadding padding(down_.weights.weight, features_, all);
  if (!padding.is_needed()) return kernels_.grouped_linear_backward(dy, x, groups, down_.weights);
  kernels::ExpertWeights padded = narrow_inputs(down_.weights, all, padding);
  const Tensor& a_grad = down_.weights.lora_a.grad;
  if (a_grad.defined()) padded.lora_a.grad = at::zeros_like(padded.lora_a.value, at::kFloat);
  const Tensor dx = kernels_.grouped_linear_backward(dy, padding.pad(x), groups, padded);
  if (a_grad.defined()) a_grad.add_(padding.strip(padded.lora_a.grad));
  return padding.strip(dx);
}

// The down projection is linear, so a choice's weight may multiply its input in place of its
// output. The weight's gradient then needs no output of the forward pass.
ExpertBank::Grads ExpertBank::backward(const Tensor& dy, const Tensor& x, const Tensor& expanded,
                                       const kernels::ExpertGroups& groups,
                                       const Tensor& weights) const {
  const Tensor factors = weights.reshape({-1, 1});
  const Tensor activated = kernels_.activate(expanded, activation_);
  const Tensor product = kernels_.empty(activated.sizes(), activated.scalar_type());
  const auto multiply = [](const Tensor& to, const Tensor& left, const Tensor& right) {
    kernels::for_each_row_block(
        [](Tensor out, const Tensor& a, const Tensor& b) { at::mul_out(out, a, b); }, to, left,
        right);
    return to;
  };
  Tensor grad = down_backward(dy, multiply(product, activated, factors), groups);
  Tensor factor_grads = multiply(product, activated, grad).sum(1, true, at::kFloat);
  if (down_.bias.weight.value.defined())
    factor_grads += kernels_.grouped_linear_backward(dy, factors, groups, down_.bias);

  grad = kernels_.activate_backward(multiply(grad, grad, factors), expanded, activation_);
  const Tensor ones = at::ones_like(factors);
  if (up_.bias.weight.grad.defined())
    std::ignore = kernels_.grouped_linear_backward(grad, ones, groups, up_.bias);
  grad = kernels_.grouped_linear_backward(grad, x, groups, up_.weights);
  // With one slot, as for the rows that ep exchanges, there is nothing to add up.
  grad = weights.size(1) == 1 ? grad.to(at::kFloat)
                              : kernels_.combine(grad, ones.view_as(weights), {});
  return {grad, factor_grads.view_as(weights)};
}

}  // namespace rollmesh::model
