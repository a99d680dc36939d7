#include "kernels/gpu/kernels.h"

namespace rollmesh::kernels::gpu {
namespace {

// A backward pass has at most this many programs, each with its own sum of the weight's gradient.
// The number is fixed, so the order of that sum is the same on every GPU.
constexpr int64_t max_backward_programs = 1024;

at::ScalarType output_dtype(NormOptions options) {
  return options.may_round ? at::kBFloat16 : at::kFloat;
}

Constant is_centered(NormOptions options) { return {options.centered ? 1 : 0}; }

// Returns the norm of the query heads, or one without weights if the heads have no norms.
NormLayer find_head_norm(const HeadTransform& transform) {
  const auto& [query, key] = std::tie(transform.query_norm, transform.key_norm);
  const NormLayer* const value = transform.value_norm;
  if (query == nullptr && key == nullptr && value == nullptr) return {};
  const auto is_alike = [&](const NormLayer* other) {
    return other != nullptr && other->options == transform.query_norm->options;
  };
  TORCH_CHECK(query != nullptr && (transform.kv_heads == 0 || is_alike(key)) &&
                  (value == nullptr || is_alike(value)) && !query->options.centered &&
                  !query->params.bias.value.defined(),
              "the GPU kernels need the same kind of RMSNorm for all heads");
  return *query;
}

// The arguments of both RoPE kernels that follow their `own`.
std::vector<Argument> with_head_arguments(std::vector<Argument> own,
                                          const HeadTransform& transform) {
  const NormOptions options = find_head_norm(transform).options;
  const auto flag = [](bool is_set) { return Constant{is_set ? 1 : 0}; };
  own.insert(own.end(), {{"heads", transform.heads},
                         {"kv_heads", transform.kv_heads},
                         {"epsilon", options.epsilon},
                         {"weight_offset", options.weight_offset},
                         {"query_scale", transform.query_scale},
                         {"size", Constant{transform.size}},
                         {"pairs", Constant{transform.rope.pairs()}},
                         {"interleaved", flag(transform.rope.is_interleaved)},
                         {"has_gates", flag(transform.has_gates)},
                         {"norms_values", flag(transform.value_norm != nullptr)},
                         {"block_half", block_for(ceil_div(transform.size, 2), 1)}});
  return own;
}

// A layer that has no keys of its own passes the queries' weight, which the kernels then discard.
Tensor key_weight(const HeadTransform& transform) {
  return (transform.key_norm != nullptr ? *transform.key_norm : find_head_norm(transform))
      .params.weight.value;
}

Runtime::MakeGrid blocks_of_heads(int64_t programs, const HeadTransform& transform) {
  return [programs, heads = transform.all_heads()](const Tile& tile) {
    return Grid{programs, ceil_div(heads, tile.at("block_heads"))};
  };
}

}  // namespace

Tensor Kernels::norm(const Tensor& x, const WeightAndBias& params, NormOptions options) const {
  const Tensor y = empty(x.sizes(), output_dtype(options));
  runtime_->launch("norm.norm", "norm", Grid{x.numel() / x.size(-1)},
                   {{"x", x.contiguous()},
                    {"weight", params.weight.value},
                    {"bias", params.bias.value},
                    {"y", y},
                    {"width", Size{x.size(-1)}},
                    {"epsilon", options.epsilon},
                    {"weight_offset", options.weight_offset},
                    {"centered", is_centered(options)}});
  return y;
}

NormedResidual Kernels::add_norm(const Tensor& x, const NormLayer& layer, const Tensor& residual,
                                 const NormLayer* next) const {
  const NormLayer second = next != nullptr ? *next : NormLayer();
  NormedResidual result = {empty(x.sizes(), at::kFloat)};
  if (next != nullptr) result.normed = empty(x.sizes(), output_dtype(second.options));
  runtime_->launch("norm.add_norm", "norm", Grid{x.size(0)},
                   {{"x", x.contiguous()},
                    {"weight", layer.params.weight.value},
                    {"bias", layer.params.bias.value},
                    {"residual", residual.contiguous()},
                    {"y", result.residual},
                    {"next_weight", second.params.weight.value},
                    {"next_bias", second.params.bias.value},
                    {"next_y", result.normed},
                    {"width", Size{x.size(1)}},
                    {"epsilon", layer.options.epsilon},
                    {"weight_offset", layer.options.weight_offset},
                    {"next_epsilon", second.options.epsilon},
                    {"next_offset", second.options.weight_offset},
                    {"centered", is_centered(layer.options)},
                    {"next_centered", is_centered(second.options)}});
  return result;
}

Tensor Kernels::norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& params,
                              NormOptions options, const Tensor& residual_grad) const {
  const int64_t width = x.size(-1);
  const int64_t rows = x.numel() / width;
  const int64_t programs = std::min(rows, max_backward_programs);
  const Tensor dx = empty(x.sizes(), at::kFloat);
  const Tensor sums =
      params.weight.grad.defined() ? empty({programs, width}, at::kFloat) : Tensor();
  runtime_->launch("norm.norm_backward", "norm", Grid{programs},
                   {{"dy", dy.contiguous()},
                    {"x", x.contiguous()},
                    {"weight", params.weight.value},
                    {"residual_grad", contiguous(residual_grad)},
                    {"dx", dx},
                    {"weight_grads", sums},
                    {"rows", rows},
                    {"width", Size{width}},
                    {"epsilon", options.epsilon},
                    {"weight_offset", options.weight_offset},
                    {"centered", is_centered(options)}});
  if (sums.defined()) params.weight.grad.add_(sums.sum(0));
  if (params.bias.grad.defined())
    params.bias.grad.add_(dy.flatten(0, -2).sum(0, false, at::kFloat));
  return dx;
}

Tensor Kernels::apply_rope(const Tensor& x, const RopeTable& rope) const {
  // The heads are passed as queries. With no KV heads, the slots and the cache are unused.
  const Tensor no_cache = empty({0, 0, x.size(2)}, at::kFloat);
  return rope_and_cache(x.flatten(1), {.heads = x.size(1), .size = x.size(2), .rope = rope},
                        empty({x.size(0)}, at::kLong), {no_cache, no_cache});
}

Tensor Kernels::rope_and_cache(const Tensor& projected, const HeadTransform& transform,
                               const Tensor& slots, const KeyValues& kv) const {
  TORCH_CHECK(kv.keys.is_contiguous() && kv.values.is_contiguous());
  const NormLayer head_norm = find_head_norm(transform);
  const Tensor queries =
      empty({projected.size(0), transform.heads, transform.size}, kv.keys.scalar_type());
  runtime_->launch("rope.rope_and_cache", "rope", blocks_of_heads(projected.size(0), transform),
                   with_head_arguments({{"projected", projected.contiguous()},
                                        {"query_weight", head_norm.params.weight.value},
                                        {"key_weight", key_weight(transform)},
                                        {"cos", contiguous(transform.rope.cos)},
                                        {"sin", contiguous(transform.rope.sin)},
                                        {"slots", slots},
                                        {"queries", queries},
                                        {"keys", kv.keys},
                                        {"values", kv.values},
                                        {"cache_slots", kv.keys.size(1)}},
                                       transform));
  return queries;
}

Tensor Kernels::rope_and_cache_backward(const AttentionGrads& grads, const Tensor& projected,
                                        const HeadTransform& transform) const {
  const NormLayer head_norm = find_head_norm(transform);
  const int64_t tokens = grads.queries.size(0);
  const int64_t programs = std::min(tokens, max_backward_programs);
  const Tensor result = empty({tokens, transform.width()}, grads.queries.scalar_type());
  const Tensor sums =
      head_norm.params.weight.grad.defined()
          ? empty({programs, transform.heads + transform.kv_heads, transform.size}, at::kFloat)
          : Tensor();
  runtime_->launch(
      "rope.rope_and_cache_backward", "rope", blocks_of_heads(programs, transform),
      with_head_arguments(
          {{"query_grads", grads.queries.contiguous()},
           {"key_grads", grads.keys.contiguous()},
           {"value_grads", grads.values.contiguous()},
           {"projected", transform.query_norm != nullptr ? projected.contiguous() : Tensor()},
           {"query_weight", head_norm.params.weight.value},
           {"key_weight", key_weight(transform)},
           {"cos", contiguous(transform.rope.cos)},
           {"sin", contiguous(transform.rope.sin)},
           {"grads", result},
           {"weight_grads", sums},
           {"tokens", tokens}},
          transform));
  if (sums.defined()) {
    const Tensor by_head = sums.sum(0);
    head_norm.params.weight.grad.add_(by_head.slice(0, 0, transform.heads).sum(0));
    if (transform.key_norm != nullptr)
      transform.key_norm->params.weight.grad.add_(by_head.slice(0, transform.heads).sum(0));
  }
  return result;
}

}  // namespace rollmesh::kernels::gpu
