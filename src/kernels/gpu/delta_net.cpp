#include <ATen/ops/softplus.h>

#include "kernels/gpu/kernels.h"
#include "kernels/states.h"

namespace rollmesh::kernels::gpu {
namespace {

// A program for each segment, head, and block of a head's `size` columns.
Runtime::MakeGrid blocks_of_columns(Range segments, int64_t heads, int64_t size) {
  return [=](const Tile& tile) {
    return Grid{segments.size, heads, ceil_div(size, tile.at("block_columns"))};
  };
}

// The distances between a state's heads and between its slots. A state has the same alignment
// however many slots it has, so the same code, with the same order of summation, serves all of
// them.
void add_state_strides(std::vector<Argument>& arguments, const Tensor& state) {
  arguments.emplace_back("slots", state.stride(0) / state.stride(1));
  arguments.emplace_back("slot_stride", Size{state.stride(1)});
}

// Completes the arguments of either pass of a convolution.
std::vector<Argument> with_conv_sizes(std::vector<Argument> arguments, const Tensor& x,
                                      const Tensor& weight, const Tensor& history) {
  TORCH_CHECK(x.stride(2) == 1 && weight.is_contiguous());
  add_state_strides(arguments, history);
  arguments.insert(arguments.end(), {{"token_stride", Size{x.stride(0)}},
                                     {"head_stride", Size{x.stride(1)}},
                                     {"size", Constant{x.size(2)}},
                                     {"taps", Constant{weight.size(1)}}});
  return arguments;
}

// Completes the arguments of a kernel of the delta rule. Its programs hold all `rows` rows of some
// columns of a state, or of the state's transpose.
std::vector<Argument> with_delta_sizes(std::vector<Argument> arguments,
                                       const DeltaRuleInputs& inputs, const Tensor& state,
                                       int64_t rows) {
  add_state_strides(arguments, state);
  arguments.insert(arguments.end(), {{"group", Constant{inputs.beta_logits.size(2)}},
                                     {"key_size", Constant{inputs.keys.size(2)}},
                                     {"value_size", Constant{inputs.values.size(2)}},
                                     {"block_rows", block_for(rows, 1)}});
  return arguments;
}

// Returns each token's and value head's beta and decay, [tokens, value heads, 2].
Tensor compute_gates(const Kernels& kernels, Runtime& runtime, const DeltaRuleInputs& inputs,
                     const DecayParams& params) {
  const Tensor& logits = inputs.beta_logits;
  TORCH_CHECK(logits.strides() == inputs.decay_logits.strides() && logits.stride(2) == 1);
  const int64_t heads = inputs.values.size(1);
  const Tensor gates = kernels.empty({logits.size(0), heads, 2}, at::kFloat);
  runtime.launch("delta_rule.compute_gates", "gates",
                 [&](const Tile& tile) { return Grid{ceil_div(logits.numel(), tile.at("block"))}; },
                 {{"beta_logits", logits},
                  {"decay_logits", inputs.decay_logits},
                  {"log_rates", params.log_rate.value},
                  {"biases", params.bias.value},
                  {"gates", gates},
                  {"count", logits.numel()},
                  {"heads", heads},
                  {"group", logits.size(2)},
                  {"token_stride", logits.stride(0)},
                  {"head_stride", logits.stride(1)}});
  return gates;
}

}  // namespace

Tensor Kernels::causal_conv(const Tensor& x, const Tensor& weight, const Tensor& history,
                            const StateMetadata& metadata) const {
  const Tensor y = empty(x.sizes(), at::kFloat);
  for (const Range wave : metadata.waves) {
    runtime_->launch("convolution.causal_conv", "convolution",
                     blocks_of_columns(wave, x.size(1), x.size(2)),
                     with_conv_sizes({{"segments", metadata.table.slice(0, wave.first)},
                                      {"x", x},
                                      {"weight", weight},
                                      {"history", history},
                                      {"y", y}},
                                     x, weight, history));
  }
  return y;
}

void Kernels::causal_conv_backward(const Tensor& dy, const Tensor& x, const Parameter& weight,
                                   const StateWithGrad& history, const StateMetadata& metadata,
                                   const Tensor& dx) const {
  TORCH_CHECK(dx.strides() == x.strides() && history.grad.strides() == history.value.strides());
  const Tensor grads = dy.contiguous();
  const Tensor sum_grads = empty(x.sizes(), at::kFloat);
  run_waves_backward(*this, metadata, history.grad, [&](Range part, const Tensor& initial_grads) {
    const Tensor sums =
        weight.grad.defined()
            ? empty({part.size, weight.value.size(0), weight.value.size(1)}, at::kFloat)
            : Tensor();
    runtime_->launch("convolution.causal_conv_backward", "convolution",
                     blocks_of_columns(part, x.size(1), x.size(2)),
                     with_conv_sizes({{"segments", metadata.table.slice(0, part.first)},
                                      {"dy", grads},
                                      {"x", x},
                                      {"weight", weight.value},
                                      {"history", history.value},
                                      {"history_grad", history.grad},
                                      {"sum_grads", sum_grads},
                                      {"dx", dx},
                                      {"weight_grads", sums},
                                      {"initial_grads", initial_grads}},
                                     x, weight.value, history.value));
    if (sums.defined()) weight.grad.add_(sums.sum(0));
  });
}

Tensor Kernels::delta_rule(const DeltaRuleInputs& inputs, const DecayParams& params,
                           const Tensor& state, const StateMetadata& metadata) const {
  const Tensor gates = compute_gates(*this, *runtime_, inputs, params);
  const Tensor y = empty(inputs.values.sizes(), at::kFloat);
  for (const Range wave : metadata.waves) {
    runtime_->launch("delta_rule.delta_rule", "delta rule",
                     blocks_of_columns(wave, y.size(1), y.size(2)),
                     with_delta_sizes({{"segments", metadata.table.slice(0, wave.first)},
                                       {"queries", inputs.queries},
                                       {"keys", inputs.keys},
                                       {"values", inputs.values},
                                       {"gates", gates},
                                       {"states", state},
                                       {"y", y}},
                                      inputs, state, inputs.keys.size(2)));
  }
  return y;
}

DeltaRuleInputs Kernels::delta_rule_backward(const Tensor& dy, const Tensor& output,
                                             const DeltaRuleInputs& inputs,
                                             const DecayParams& params, const StateWithGrad& state,
                                             const StateMetadata& metadata) const {
  TORCH_CHECK(state.grad.strides() == state.value.strides());
  const int64_t tokens = dy.size(0);
  const int64_t heads = dy.size(1);
  const int64_t key_size = inputs.keys.size(2);
  const int64_t value_size = dy.size(2);
  const Tensor grads = dy.contiguous();
  const Tensor gates = compute_gates(*this, *runtime_, inputs, params);
  const Tensor errors = empty(dy.sizes(), at::kFloat);
  const Tensor value_grads = empty(dy.sizes(), at::kFloat);
  // Each value head has its own gradients of the queries and the keys, and each block of its
  // columns its own gradients of the gates. No tile has fewer than 8 columns.
  const Tensor key_grads = empty({2, tokens, heads, key_size}, at::kFloat);
  const Tensor gate_grads = empty({tokens, heads, 2, ceil_div(value_size, 8)}, at::kFloat).zero_();
  const Tensor checkpoints =
      empty({1 + (tokens / state_checkpoint_tokens), heads, key_size, value_size}, at::kFloat);
  run_waves_backward(*this, metadata, state.grad, [&](Range part, const Tensor& initial_grads) {
    const auto launch = [&](const char* kernel, int64_t rows, int64_t columns,
                            std::initializer_list<Argument> own) {
      std::vector<Argument> arguments = {{"segments", metadata.table.slice(0, part.first)},
                                         {"queries", inputs.queries},
                                         {"keys", inputs.keys},
                                         {"gates", gates},
                                         {"states", state.value},
                                         {"state_grads", state.grad},
                                         {"dy", grads},
                                         {"errors", errors},
                                         {"value_grads", value_grads}};
      arguments.insert(arguments.end(), own);
      runtime_->launch(kernel, "delta rule grads", blocks_of_columns(part, heads, columns),
                       with_delta_sizes(std::move(arguments), inputs, state.value, rows));
    };
    launch("delta_rule.differentiate_values", key_size, value_size,
           {{"values", inputs.values},
            {"output", output},
            {"checkpoints", checkpoints},
            {"gate_grads", gate_grads},
            {"initial_grads", initial_grads},
            {"gate_parts", Constant{gate_grads.size(3)}},
            {"checkpoint_tokens", Constant{state_checkpoint_tokens}}});
    launch("delta_rule.differentiate_keys", value_size, key_size,
           {{"query_grads", key_grads[0]}, {"key_grads", key_grads[1]}});
  });

  const at::IntArrayRef gate_shape = inputs.beta_logits.sizes();
  const Tensor by_key_head =
      key_grads.view({2, tokens, gate_shape[1], gate_shape[2], key_size}).sum(3);
  const Tensor sums = gate_grads.sum(3);
  const Tensor betas = gates.select(2, 0);
  const Tensor decay_inputs = inputs.decay_logits.flatten(1).to(at::kFloat) + params.bias.value;
  const Tensor softplus_grads = sums.select(2, 1) * -params.log_rate.value.exp();
  const Tensor decay_grads = softplus_grads * decay_inputs.sigmoid();
  if (params.log_rate.grad.defined())
    params.log_rate.grad.add_((softplus_grads * at::softplus(decay_inputs)).sum(0));
  if (params.bias.grad.defined()) params.bias.grad.add_(decay_grads.sum(0));
  return {by_key_head[0], by_key_head[1], value_grads,
          (sums.select(2, 0) * betas * (1 - betas)).reshape(gate_shape),
          decay_grads.reshape(gate_shape)};
}

}  // namespace rollmesh::kernels::gpu
