#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "kernels/reference/differentiate.h"
#include "kernels/reference/kernels.h"
#include "kernels/states.h"

namespace rollmesh::kernels::reference {
namespace {

// What a recurrence makes of one segment.
struct Continued {
  Tensor outputs;  // a row for each token
  Tensor state;    // [heads, width]
};

Tensor segment_rows(const Tensor& tensor, Range rows) {
  return tensor.narrow(0, rows.first, rows.size).to(at::kFloat);
}

// A copy of a slot, since the pass may overwrite the slot while autograd still needs its values.
Tensor read_slot(const Tensor& state, int64_t slot) {
  return slot == no_state ? at::zeros({state.size(0), state.size(2)}, state.options())
                          : state.select(1, slot).clone(at::MemoryFormat::Contiguous);
}

// Runs `recur(rows, initial state)` on each segment. The outputs have the shape of `like`.
template <class Recur>
Tensor run_segments(const Tensor& like, const Tensor& state, const StateMetadata& metadata,
                    const Recur& recur) {
  const Tensor outputs = at::zeros(like.sizes(), state.options());
  for (const auto& [rows, slots] : metadata.segments) {
    const Continued result = recur(rows, read_slot(state, slots.from));
    outputs.narrow(0, rows.first, rows.size).copy_(result.outputs);
    if (slots.to != no_state) state.select(1, slots.to).copy_(result.state);
  }
  return outputs;
}

// Returns the gradient of each of `inputs` of `recur(inputs)`, from those of both of its results.
template <class Recur>
std::vector<Tensor> differentiate_segment(const Tensor& dy, const Tensor& state_grad,
                                          const StateSegment& segment, std::vector<Tensor> inputs,
                                          const Recur& recur) {
  const auto join = [](const Continued& result) {
    return at::cat({result.outputs.flatten(), result.state.flatten()});
  };
  return differentiate(
      join({segment_rows(dy, segment.rows), read_slot(state_grad, segment.slots.to)}),
      std::move(inputs), [&](const std::vector<Tensor>& leaves) { return join(recur(leaves)); });
}

Continued convolve(const Tensor& x, const Tensor& weight, const Tensor& history) {
  const int64_t tokens = x.size(0);
  const int64_t taps = weight.size(1);
  const Tensor inputs =
      at::cat({history.view({x.size(1), taps - 1, x.size(2)}).transpose(0, 1), x});
  Tensor sum = at::zeros(x.sizes(), x.options());
  for (int64_t tap = 0; tap < taps; ++tap)
    sum = sum + (inputs.narrow(0, tap, tokens) * weight.select(1, tap).view(x.sizes().slice(1)));
  return {at::silu(sum), inputs.slice(0, tokens).transpose(0, 1).flatten(1)};
}

// The operands of the delta rule for one segment: its five inputs, the two parameters and the
// state.
std::vector<Tensor> list_delta_operands(const DeltaRuleInputs& inputs, const DecayParams& params,
                                        Range rows, const Tensor& state) {
  return {segment_rows(inputs.queries, rows),
          segment_rows(inputs.keys, rows),
          segment_rows(inputs.values, rows),
          segment_rows(inputs.beta_logits, rows),
          segment_rows(inputs.decay_logits, rows),
          params.log_rate.value,
          params.bias.value,
          state};
}

Continued apply_delta_rule(const std::vector<Tensor>& operands) {
  const int64_t tokens = operands[0].size(0);
  const int64_t key_heads = operands[0].size(1);
  // Returns each token's part, which broadcasts against [key heads, group, key size, value size].
  const auto by_token = [&](const Tensor& tensor, int64_t key_size, int64_t value_size) {
    return tensor.reshape({tokens, key_heads, -1, key_size, value_size}).unbind();
  };
  const int64_t key_size = operands[0].size(2);
  const int64_t value_size = operands[2].size(2);
  const std::vector<Tensor> queries = by_token(operands[0], key_size, 1);
  const std::vector<Tensor> keys = by_token(operands[1], key_size, 1);
  const std::vector<Tensor> values = by_token(operands[2], 1, value_size);
  const std::vector<Tensor> betas = by_token(operands[3].sigmoid(), 1, 1);
  const std::vector<Tensor> decays = by_token(
      (-operands[5].exp() * at::softplus(operands[4].flatten(1) + operands[6])).exp(), 1, 1);
  Tensor state = operands[7].view({key_heads, -1, key_size, value_size});
  std::vector<Tensor> outputs;
  for (int64_t token = 0; token < tokens; ++token) {
    state = state * decays[token];
    const Tensor error = values[token] - (state * keys[token]).sum(2, /*keepdim=*/true);
    state = state + (keys[token] * (betas[token] * error));
    outputs.push_back((state * queries[token]).sum(2).flatten(0, 1));
  }
  return {at::stack(outputs), state.flatten(1)};
}

}  // namespace

Tensor Kernels::causal_conv(const Tensor& x, const Tensor& weight, const Tensor& history,
                            const StateMetadata& metadata) const {
  return run_segments(x, history, metadata, [&](Range rows, const Tensor& initial) {
    return convolve(segment_rows(x, rows), weight, initial);
  });
}

void Kernels::causal_conv_backward(const Tensor& dy, const Tensor& x, const Parameter& weight,
                                   const StateWithGrad& history, const StateMetadata& metadata,
                                   const Tensor& dx) const {
  run_waves_backward(*this, metadata, history.grad, [&](Range part, const Tensor& initial_grads) {
    for (int64_t index = 0; index < part.size; ++index) {
      const StateSegment& segment = metadata.segments[part.first + index];
      const std::vector<Tensor> grads =
          differentiate_segment(dy, history.grad, segment,
                                {segment_rows(x, segment.rows), weight.value,
                                 read_slot(history.value, segment.slots.from)},
                                [](const std::vector<Tensor>& leaves) {
                                  return convolve(leaves[0], leaves[1], leaves[2]);
                                });
      dx.narrow(0, segment.rows.first, segment.rows.size).copy_(grads[0]);
      if (weight.grad.defined()) weight.grad.add_(grads[1]);
      initial_grads.select(1, index).copy_(grads[2]);
    }
  });
}

Tensor Kernels::delta_rule(const DeltaRuleInputs& inputs, const DecayParams& params,
                           const Tensor& state, const StateMetadata& metadata) const {
  return run_segments(inputs.values, state, metadata, [&](Range rows, const Tensor& initial) {
    return apply_delta_rule(list_delta_operands(inputs, params, rows, initial));
  });
}

DeltaRuleInputs Kernels::delta_rule_backward(const Tensor& dy, const Tensor& /*output*/,
                                             const DeltaRuleInputs& inputs,
                                             const DecayParams& params, const StateWithGrad& state,
                                             const StateMetadata& metadata) const {
  std::vector<Tensor> all;
  for (const Tensor& input :
       {inputs.queries, inputs.keys, inputs.values, inputs.beta_logits, inputs.decay_logits})
    all.push_back(empty(input.sizes(), at::kFloat));
  // Autograd keeps several copies of the state for each token. Each segment is therefore cut into
  // pieces, and only the states between those are kept.
  const auto differentiate_pieces = [&](const StateSegment& segment) {
    std::vector<Range> pieces;
    std::vector<Tensor> starts = {read_slot(state.value, segment.slots.from)};
    for (int64_t first = segment.rows.first; first < segment.rows.end();
         first += state_checkpoint_tokens) {
      if (!pieces.empty()) {
        starts.push_back(
            apply_delta_rule(list_delta_operands(inputs, params, pieces.back(), starts.back()))
                .state);
      }
      pieces.push_back(intersect({first, state_checkpoint_tokens}, segment.rows));
    }
    Tensor grad = read_slot(state.grad, segment.slots.to);
    for (; !pieces.empty(); pieces.pop_back(), starts.pop_back()) {
      const Range rows = pieces.back();
      const std::vector<Tensor> grads = differentiate_segment(
          dy, grad.unsqueeze(1), {rows, {.to = 0}},
          list_delta_operands(inputs, params, rows, starts.back()), apply_delta_rule);
      for (std::size_t input = 0; input < all.size(); ++input)
        all[input].narrow(0, rows.first, rows.size).copy_(grads[input]);
      if (params.log_rate.grad.defined()) params.log_rate.grad.add_(grads[5]);
      if (params.bias.grad.defined()) params.bias.grad.add_(grads[6]);
      grad = grads[7];
    }
    return grad;
  };
  run_waves_backward(*this, metadata, state.grad, [&](Range part, const Tensor& initial_grads) {
    for (int64_t index = 0; index < part.size; ++index)
      initial_grads.select(1, index).copy_(
          differentiate_pieces(metadata.segments[part.first + index]));
  });
  return {all[0], all[1], all[2], all[3], all[4]};
}

}  // namespace rollmesh::kernels::reference
