#include "model/layer.h"

#include <ATen/ops/cat.h>

#include <numbers>

namespace rollmesh::model {
namespace {

using schema::Role;

kernels::ActivationOptions activation_of(const schema::ModelSpec& model) {
  if (model.activation == schema::Activation::silu) return {.gated = model.gated};
  // (1 + tanh(u)) / 2 is sigmoid(2u), and GELU's u is sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {.linear = static_cast<float>(linear),
          .cubic = static_cast<float>(0.044715 * linear),
          .gated = model.gated};
}

// Adds a pass's gradients to the total, and takes those of its own slots out, now that they are
// whole.
Tensor settle(const Tensor& total, const Tensor& grads, const Tensor& slots) {
  Tensor own = total.add_(grads).index_select(0, slots);
  total.index_fill_(0, slots, 0);
  return own;
}

}  // namespace

kernels::NormOptions norm_of(const schema::ModelSpec& model) {
  return {.centered = model.layer_norm, .epsilon = static_cast<float>(model.norm_epsilon)};
}

Layer::Layer(const schema::ModelSpec& model, const kernels::Kernels& kernels, const Weights& base,
             const Weights& own, const comm::ProcessGroup& tp, schema::ReductionChunks leaves,
             int64_t index)
    : model_(model),
      kernels_(kernels),
      tp_(tp),
      leaves_(std::move(leaves)),
      index_(index),
      window_(model.windows[index]),
      norm_(norm_of(model)),
      activation_(activation_of(model)),
      attention_norm_(base.at(Role::attention_norm, index)),
      qkv_(model, kernels, base, own, Role::qkv, index),
      query_norm_(base.at(Role::query_norm, index)),
      key_norm_(base.at(Role::key_norm, index)),
      attention_out_(model, kernels, base, own, Role::attention_out, index),
      mlp_norm_(base.at(Role::mlp_norm, index)),
      mlp_in_(model, kernels, base, own, Role::mlp_in, index),
      mlp_out_(model, kernels, base, own, Role::mlp_out, index) {}

Tensor Layer::apply(Linear Layer::* matrix, const ForwardContext& pass, const Tensor& x,
                    const Tensor& skip) const {
  Tensor y = (this->*matrix).forward(x, skip);
  for (const auto& [rows, layers, embedding] : pass.adapted) {
    ((*layers)[index_].*matrix)
        .adapt(x.narrow(0, rows.first, rows.size), y.narrow(0, rows.first, rows.size));
  }
  return y;
}

Tensor Layer::contract(Linear Layer::* matrix, const std::vector<Range>& leaves,
                       const ForwardContext& pass, const Tensor& x, const Tensor& skip) const {
  if (leaves.size() == 1) return sum(apply(matrix, pass, x, once(skip)));
  TORCH_CHECK(pass.adapted.empty(), "a server's calls have no other tp to agree with");
  std::vector<Tensor> terms;
  for (const Range leaf : leaves) {
    terms.push_back(
        (this->*matrix)
            .narrow(leaf)
            .forward(x.narrow(1, leaf.first, leaf.size), leaf.first == 0 ? once(skip) : Tensor())
            .to(at::kFloat));
  }
  return tp_.all_reduce(std::move(terms));
}

Layer::Heads Layer::split(const Tensor& projected) const {
  const std::vector<Tensor> parts =
      projected.view({projected.size(0), -1, model_.head_size})
          .split_with_sizes({model_.heads, model_.kv_heads, model_.kv_heads}, 1);
  return {parts[0], parts[1], parts[2]};
}

void Layer::place(const ForwardContext& pass, const kernels::KeyValues& kv, Saved& saved) const {
  auto [queries, keys, values] = split(saved.projected);
  if (model_.head_norms) {
    queries = kernels_.norm(queries, query_norm_, norm_);
    keys = kernels_.norm(keys, key_norm_, norm_);
  }
  if (model_.has_rope()) {
    queries = kernels_.apply_rope(queries, pass.cos, pass.sin);
    keys = kernels_.apply_rope(keys, pass.cos, pass.sin);
  }
  kernels_.write_kv_cache(keys, pass.slots, kv.keys);
  kernels_.write_kv_cache(values, pass.slots, kv.values);
  saved.queries = queries;
  saved.kv = kv;
}

Tensor Layer::forward(const Tensor& x, const ForwardContext& pass, const kernels::KeyValues& kv,
                      Saved& saved) const {
  saved.input = x;
  saved.projected = apply(&Layer::qkv_, pass, kernels_.norm(x, attention_norm_, norm_));
  place(pass, kv, saved);
  saved.attended = kernels_.attention(saved.queries, kv, pass.segments, window_).flatten(1);
  saved.middle = contract(&Layer::attention_out_, leaves_.attention, pass, saved.attended, x);
  saved.mlp_in = apply(&Layer::mlp_in_, pass, kernels_.norm(saved.middle, mlp_norm_, norm_));
  return contract(&Layer::mlp_out_, leaves_.mlp, pass, kernels_.activate(saved.mlp_in, activation_),
                  saved.middle);
}

Tensor Layer::backward(const Tensor& dy, const ForwardContext& pass, const Saved& saved,
                       const KeyValueGrads* shared) const {
  return attention_backward(mlp_backward(dy, saved), pass, saved, shared);
}

Tensor Layer::mlp_backward(const Tensor& dy, const Saved& saved) const {
  Tensor grad = mlp_out_.backward(dy, kernels_.activate(saved.mlp_in, activation_));
  grad = kernels_.activate_backward(grad, saved.mlp_in, activation_);
  grad = mlp_in_.backward(grad, kernels_.norm(saved.middle, mlp_norm_, norm_));
  return sum(kernels_.norm_backward(grad, saved.middle, mlp_norm_, norm_, once(dy)));
}

Tensor Layer::attention_backward(const Tensor& dy, const ForwardContext& pass, const Saved& saved,
                                 const KeyValueGrads* shared) const {
  Tensor grad = attention_out_.backward(dy, saved.attended);
  auto [queries, keys, values] = kernels_.attention_backward(
      grad.view(saved.queries.sizes()), saved.queries, saved.kv, pass.segments, window_);
  if (shared != nullptr) {
    keys = settle(shared->keys, keys, pass.slots);
    values = settle(shared->values, values, pass.slots);
  }
  if (model_.has_rope()) {
    const Tensor back = -pass.sin;
    queries = kernels_.apply_rope(queries, pass.cos, back);
    keys = kernels_.apply_rope(keys, pass.cos, back);
  }
  if (model_.head_norms) {
    const Heads inputs = split(saved.projected);
    queries = kernels_.norm_backward(queries, inputs.queries, query_norm_, norm_, {});
    keys = kernels_.norm_backward(keys, inputs.keys, key_norm_, norm_, {});
  }
  grad = kernels_.empty({dy.size(0), model_.qkv_width()}, at::kFloat);
  at::cat_out(grad, {queries.flatten(1), keys.flatten(1), values.flatten(1)}, 1);
  grad = qkv_.backward(grad, kernels_.norm(saved.input, attention_norm_, norm_));
  return sum(kernels_.norm_backward(grad, saved.input, attention_norm_, norm_, once(dy)));
}

}  // namespace rollmesh::model
