#include "model/blocks/attention.h"

#include <ATen/ops/cat.h>

#include <cmath>

namespace rollmesh::model {
namespace {

using schema::AttentionSpec;

kernels::KeyValues as_key_values(const BlockState& state) { return {state.at(0), state.at(1)}; }

// Adds one pass's key or value gradients, [slots, heads, head size], to `state_grad`, which several
// passes share. The gradients of the pass's own `slots` are then complete, so the function returns
// those and zeroes them in `state_grad`.
Tensor take_own_grads(const Tensor& state_grad, const Tensor& grads, const Tensor& slots) {
  const Tensor by_slot = state_grad.transpose(0, 1);
  Tensor own = by_slot.add_(grads).index_select(0, slots);
  by_slot.index_fill_(0, slots, 0);
  return own;
}

}  // namespace

Attention::Attention(const schema::BlockKind& spec, const ModuleContext& context)
    : Block(spec, context),
      spec_(std::get<AttentionSpec>(spec)),
      heads_(spec_.query_dim().units(context.tp).size),
      kv_heads_(spec_.kv_dim().units(context.tp).size),
      qkv_(spec_.qkv_linear(), context),
      output_(spec_.output_linear(), context),
      query_norm_(make_optional_norm(spec_.query_norm, context)),
      key_norm_(make_optional_norm(spec_.key_norm, context)) {}

Attention::Heads Attention::split_heads(const Tensor& projected) const {
  const std::vector<Tensor> parts = projected.view({projected.size(0), -1, spec_.head_size})
                                        .split_with_sizes({heads_, kv_heads_, kv_heads_}, 1);
  return {parts[0], parts[1], parts[2]};
}

// The kernels always scale the attention scores by 1 / sqrt(head size). A model with another scale
// gets it by multiplying the queries by the ratio of the two.
Tensor Attention::scale_queries(const Tensor& queries) const {
  if (!spec_.scale) return queries;
  const auto factor = static_cast<float>(*spec_.scale * std::sqrt(real(spec_.head_size)));
  return factor == 1 ? queries : queries * factor;
}

bool Attention::restore(const ForwardContext& context, BlockActivations& activations) const {
  auto [queries, keys, values] = split_heads(activations.tensors[AttentionSpec::projected]);
  if (query_norm_) queries = query_norm_->forward(queries);
  if (key_norm_) keys = key_norm_->forward(keys);
  if (spec_.rope) {
    const auto& [cos, sin] = context.ropes[*spec_.rope];
    queries = kernels().apply_rope(queries, cos, sin);
    keys = kernels().apply_rope(keys, cos, sin);
  }
  const kernels::KeyValues cache = as_key_values(activations.state);
  kernels().write_kv_cache(keys, context.slots, cache.keys);
  kernels().write_kv_cache(values, context.slots, cache.values);
  activations.tensors[AttentionSpec::queries] = scale_queries(queries);
  return true;
}

Tensor Attention::forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                          BlockActivations& activations) const {
  std::vector<Tensor>& saved = activations.tensors;
  saved[AttentionSpec::projected] = qkv_.forward(x, context);
  // `restore` applies the head norms and RoPE, and writes the keys and values to the KV cache.
  restore(context, activations);
  saved[AttentionSpec::attended] =
      kernels()
          .attention(saved[AttentionSpec::queries], as_key_values(activations.state),
                     context.segments, spec_.window)
          .flatten(1);
  return output_.forward(saved[AttentionSpec::attended], context, skip);
}

Tensor Attention::backward(const Tensor& dy, const Tensor& x, const ForwardContext& context,
                           const BlockActivations& activations,
                           const BlockState& state_grads) const {
  const std::vector<Tensor>& saved = activations.tensors;
  Tensor grad = output_.backward(dy, saved[AttentionSpec::attended]);
  auto [queries, keys, values] = kernels().attention_backward(
      grad.view(saved[AttentionSpec::queries].sizes()), saved[AttentionSpec::queries],
      as_key_values(activations.state), context.segments, spec_.window);
  if (!state_grads.empty()) {
    keys = take_own_grads(state_grads[0], keys, context.slots);
    values = take_own_grads(state_grads[1], values, context.slots);
  }
  queries = scale_queries(queries);
  if (spec_.rope) {
    const auto& [cos, sin] = context.ropes[*spec_.rope];
    // The backward pass of a rotation is the rotation by the opposite angle.
    const Tensor inverse = -sin;
    queries = kernels().apply_rope(queries, cos, inverse);
    keys = kernels().apply_rope(keys, cos, inverse);
  }
  if (query_norm_ || key_norm_) {
    const Heads inputs = split_heads(saved[AttentionSpec::projected]);
    if (query_norm_) queries = query_norm_->backward(queries, inputs.queries);
    if (key_norm_) keys = key_norm_->backward(keys, inputs.keys);
  }
  grad = kernels().empty({dy.size(0), (heads_ + (2 * kv_heads_)) * spec_.head_size}, at::kFloat);
  at::cat_out(grad, {queries.flatten(1), keys.flatten(1), values.flatten(1)}, 1);
  return qkv_.backward(grad, x);
}

}  // namespace rollmesh::model
