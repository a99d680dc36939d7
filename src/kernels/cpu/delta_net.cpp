#include <array>
#include <cmath>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"
#include "kernels/states.h"

namespace rollmesh::kernels::cpu {
namespace {

// The tokens of one task of a convolution. Only a segment's first task then reads its history.
constexpr int64_t conv_task_tokens = 32;
static_assert(conv_task_tokens >= max_conv_taps);

// Returns a head's row of a state, [heads, slots, width], from `offset` on, or null for `no_state`.
float* find_slot(const TokenRows& state, int64_t head, int64_t slot, int64_t offset = 0) {
  return slot == no_state ? nullptr : state.at(head, slot) + offset;
}

// One head's inputs of a convolution over a segment, or their gradients. Row 0 is the oldest of the
// history, and the segment's own rows follow the history's.
struct ConvInputs {
  float* history;
  const TokenRows& rows;
  int64_t first_row;
  int64_t head;
  int64_t taps;

  float* operator[](int64_t index) const {
    return index < taps - 1 ? history + (index * rows.size())
                            : rows.at(first_row + index - (taps - 1), head);
  }
  // The rows that a token's taps read.
  [[nodiscard]] std::array<float*, max_conv_taps> window(int64_t token) const {
    std::array<float*, max_conv_taps> pointers = {};
    for (int64_t tap = 0; tap < taps; ++tap) pointers.at(tap) = (*this)[token + tap];
    return pointers;
  }
};

// The operands that the forward and the backward pass of a convolution share.
class Convolution {
 public:
  Convolution(const Tensor& x, const Tensor& weight, const Tensor& history)
      : x_(x),
        history_(history),
        taps_(weight.size(1)),
        by_tap_(weight.t().contiguous()),
        weight_{by_tap_.const_data_ptr<float>(), weight.size(0)},
        zeros_(history.size(2)) {
    TORCH_CHECK(taps_ <= max_conv_taps);
  }

  [[nodiscard]] ConvInputs inputs(const StateSegment& segment, int64_t head) {
    float* const history = find_slot(history_, head, segment.slots.from);
    return {history != nullptr ? history : zeros_.data(), x_, segment.rows.first, head, taps_};
  }
  [[nodiscard]] ConvRow row(const std::array<float*, max_conv_taps>& window, int64_t head) const {
    return {window.data(), {weight_.data + (head * x_.size()), weight_.stride}, taps_, x_.size()};
  }
  // Rows move towards the front, so this is right for an update in place too.
  void write_history(const StateSegment& segment, int64_t head) {
    float* const to = find_slot(history_, head, segment.slots.to);
    for (int64_t index = 0; to != nullptr && index < taps_ - 1; ++index)
      std::copy_n(inputs(segment, head)[segment.rows.size + index], x_.size(),
                  to + (index * x_.size()));
  }

 private:
  TokenRows x_;
  TokenRows history_;
  int64_t taps_;
  Tensor by_tap_;
  MatrixView<const float> weight_;
  std::vector<float> zeros_;
};

float logistic(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

// The operands that the forward and the backward pass of the delta rule share.
struct DeltaRule {
  DeltaRule(const DeltaRuleInputs& inputs, const DecayParams& params, const Tensor& state)
      : queries(inputs.queries),
        keys(inputs.keys),
        values(inputs.values),
        beta_logits(inputs.beta_logits),
        decay_logits(inputs.decay_logits),
        states(state),
        log_rates(params.log_rate.value.const_data_ptr<float>()),
        biases(params.bias.value.const_data_ptr<float>()),
        key_heads(inputs.keys.size(1)),
        heads(inputs.values.size(1)),
        group(heads / key_heads) {}

  [[nodiscard]] float decay_input(int64_t row, int64_t head) const {
    return decay_logits.at(row, head / group)[head % group] + biases[head];
  }
  // A value head's matrix in a state or in a state's gradient.
  [[nodiscard]] float* matrix(const TokenRows& state, int64_t head, int64_t slot) const {
    return find_slot(state, head / group, slot, head % group * keys.size() * values.size());
  }
  // These give one head of a tensor that has the shape of the keys, or that of the values.
  template <class T = const float>
  [[nodiscard]] MatrixView<T> like_keys(const TokenRows& rows, int64_t row, int64_t head) const {
    return {rows.at(row, head / group), key_heads * keys.size()};
  }
  template <class T = const float>
  [[nodiscard]] MatrixView<T> like_values(const TokenRows& rows, int64_t row, int64_t head) const {
    return {rows.at(row, head), heads * values.size()};
  }

  // The result is valid until this thread's next call.
  [[nodiscard]] DeltaHead prepare(const StateSegment& segment, int64_t head) const {
    thread_local ScratchBuffer<float> gates;
    const auto [first, tokens] = segment.rows;
    float* const betas = gates.get(2 * tokens);
    float* const decays = betas + tokens;
    const float rate = std::exp(log_rates[head]);
    for (int64_t token = 0; token < tokens; ++token) {
      betas[token] = logistic(beta_logits.at(first + token, head / group)[head % group]);
      decays[token] = std::exp(-rate * softplus(decay_input(first + token, head)));
    }
    return {like_keys(queries, first, head),
            like_keys(keys, first, head),
            like_values(values, first, head),
            betas,
            decays,
            matrix(states, head, segment.slots.from),
            tokens,
            keys.size(),
            values.size()};
  }
  // Room for so many strips of a state or of its transpose.
  [[nodiscard]] float* strips(int64_t count) const {
    thread_local ScratchBuffer<float> buffer;
    return buffer.get(count * max_strip_width * std::max(keys.size(), values.size()));
  }

  TokenRows queries;
  TokenRows keys;
  TokenRows values;
  TokenRows beta_logits;
  TokenRows decay_logits;
  TokenRows states;
  const float* log_rates;
  const float* biases;
  int64_t key_heads;
  int64_t heads;
  int64_t group;
};

// Turns the gradients of the betas and of the decays' logarithms, each [value heads, tokens], into
// those of their logits in place, and adds to the gradients of the parameters.
void differentiate_gates(const DeltaRule& rule, const DecayParams& params,
                         const TokenRows& beta_grads, const TokenRows& decay_grads) {
  float* const log_rate_grads = optional_floats(params.log_rate.grad);
  float* const bias_grads = optional_floats(params.bias.grad);
  parallel_for(rule.heads, [&](int64_t head) {
    const float rate = std::exp(rule.log_rates[head]);
    double log_rate_grad = 0;
    double bias_grad = 0;
    for (int64_t row = 0; row < beta_grads.size(); ++row) {
      const float beta = logistic(rule.beta_logits.at(row, head / rule.group)[head % rule.group]);
      beta_grads[head][row] *= beta * (1 - beta);
      float& grad = decay_grads[head][row];
      log_rate_grad -= grad * rate * softplus(rule.decay_input(row, head));
      grad *= -rate * logistic(rule.decay_input(row, head));
      bias_grad += grad;
    }
    if (log_rate_grads != nullptr) log_rate_grads[head] += static_cast<float>(log_rate_grad);
    if (bias_grads != nullptr) bias_grads[head] += static_cast<float>(bias_grad);
  });
}

}  // namespace

Tensor Kernels::causal_conv(const Tensor& x, const Tensor& weight, const Tensor& history,
                            const StateMetadata& metadata) const {
  const Tensor y = empty(x.sizes(), at::kFloat);
  const TokenRows outputs(y);
  const int64_t heads = x.size(1);
  Convolution conv(x, weight, history);
  for (const Range wave : metadata.waves) {
    std::vector<std::pair<const StateSegment*, int64_t>> tasks;  // each with its first token
    for (const StateSegment& segment :
         std::span(metadata.segments).subspan(wave.first, wave.size)) {
      for (int64_t first = 0; first < segment.rows.size; first += conv_task_tokens)
        tasks.emplace_back(&segment, first);
    }
    parallel_for(std::ssize(tasks), [&](int64_t task) {
      const auto [segment, first] = tasks[task];
      for (int64_t token = first; token < std::min(first + conv_task_tokens, segment->rows.size);
           ++token) {
        for (int64_t head = 0; head < heads; ++head) {
          variant_.causal_conv(conv.row(conv.inputs(*segment, head).window(token), head),
                               outputs.at(segment->rows.first + token, head));
        }
      }
      for (int64_t head = 0; first == 0 && head < heads; ++head) conv.write_history(*segment, head);
    });
  }
  return y;
}

void Kernels::causal_conv_backward(const Tensor& dy, const Tensor& x, const Parameter& weight,
                                   const StateWithGrad& history, const StateMetadata& metadata,
                                   const Tensor& dx) const {
  const TokenRows grads(dy);
  const TokenRows input_grads(dx);
  const TokenRows final_grads(history.grad);
  const int64_t heads = x.size(1);
  const int64_t size = x.size(2);
  const int64_t taps = weight.value.size(1);
  Convolution conv(x, weight.value, history.value);
  dx.zero_();
  run_waves_backward(*this, metadata, history.grad, [&](Range part, const Tensor& initial_grads) {
    const TokenRows history_grads(initial_grads.zero_());
    // Each segment has its own sum of the weight's gradient, and those are then added in order.
    const Tensor sums = empty({part.size, taps, heads * size}, at::kFloat).zero_();
    const TokenRows weight_grads(sums);
    parallel_for(part.size * heads, [&](int64_t task) {
      const int64_t index = task / heads;
      const int64_t head = task % heads;
      const StateSegment& segment = metadata.segments[part.first + index];
      const ConvInputs inputs = conv.inputs(segment, head);
      const ConvInputs own = {history_grads.at(head, index), input_grads, segment.rows.first, head,
                              taps};
      for (int64_t token = 0; token < segment.rows.size; ++token) {
        variant_.causal_conv_backward(
            conv.row(inputs.window(token), head), grads.at(segment.rows.first + token, head),
            own.window(token).data(), {weight_grads.at(index, 0) + (head * size), heads * size});
      }
      const float* later = find_slot(final_grads, head, segment.slots.to);
      for (int64_t row = 0; later != nullptr && row < taps - 1; ++row)
        add_to(own[segment.rows.size + row], later + (row * size), size);
    });
    if (!weight.grad.defined()) return;
    for (int64_t index = 1; index < part.size; ++index) sums[0].add_(sums[index]);
    weight.grad.add_(sums[0].t());
  });
}

Tensor Kernels::delta_rule(const DeltaRuleInputs& inputs, const DecayParams& params,
                           const Tensor& state, const StateMetadata& metadata) const {
  const DeltaRule rule(inputs, params, state);
  const Tensor y = empty(inputs.values.sizes(), at::kFloat);
  const TokenRows outputs(y);
  for (const Range wave : metadata.waves) {
    parallel_for(wave.size * rule.heads, [&](int64_t task) {
      const StateSegment& segment = metadata.segments[wave.first + (task / rule.heads)];
      const int64_t head = task % rule.heads;
      variant_.delta_rule(rule.prepare(segment, head),
                          rule.like_values<float>(outputs, segment.rows.first, head),
                          rule.matrix(rule.states, head, segment.slots.to), rule.strips(1));
    });
  }
  return y;
}

DeltaRuleInputs Kernels::delta_rule_backward(const Tensor& dy, const Tensor& output,
                                             const DeltaRuleInputs& inputs,
                                             const DecayParams& params, const StateWithGrad& state,
                                             const StateMetadata& metadata) const {
  TORCH_CHECK(dy.is_contiguous() && output.is_contiguous());
  const DeltaRule rule(inputs, params, state.value);
  const Tensor gates = empty({2, rule.heads, dy.size(0)}, at::kFloat).zero_();
  const auto by_token = [&](const Tensor& gate) {
    return gate.t().view(inputs.beta_logits.sizes());
  };
  DeltaRuleInputs grads = {empty(inputs.queries.sizes(), at::kFloat).zero_(),
                           empty(inputs.keys.sizes(), at::kFloat).zero_(),
                           empty(inputs.values.sizes(), at::kFloat), by_token(gates[0]),
                           by_token(gates[1])};
  const TokenRows outputs(output);
  const TokenRows output_grads(dy);
  const TokenRows final_grads(state.grad);
  const TokenRows query_grads(grads.queries);
  const TokenRows key_grads(grads.keys);
  const TokenRows value_grads(grads.values);
  const TokenRows beta_grads(gates[0]);
  const TokenRows decay_grads(gates[1]);
  run_waves_backward(*this, metadata, state.grad, [&](Range part, const Tensor& initial_grads) {
    const TokenRows starts(initial_grads);
    // A task is a key head, because the value heads of its group add to the same gradients.
    parallel_for(part.size * rule.key_heads, [&](int64_t task) {
      thread_local ScratchBuffer<float> errors;
      const int64_t index = task / rule.key_heads;
      const StateSegment& segment = metadata.segments[part.first + index];
      const auto [row, tokens] = segment.rows;
      const Range heads = {task % rule.key_heads * rule.group, rule.group};
      for (int64_t head = heads.first; head < heads.end(); ++head) {
        variant_.delta_rule_backward(
            rule.prepare(segment, head),
            {.output = rule.like_values(outputs, row, head),
             .dy = rule.like_values(output_grads, row, head),
             .final_state = rule.matrix(final_grads, head, segment.slots.to),
             .queries = rule.like_keys<float>(query_grads, row, head),
             .keys = rule.like_keys<float>(key_grads, row, head),
             .betas = beta_grads[head] + row,
             .log_decays = decay_grads[head] + row,
             .values = rule.like_values<float>(value_grads, row, head),
             .initial_state = rule.matrix(starts, head, index)},
            rule.strips(2 + (tokens / state_checkpoint_tokens)),
            errors.get(tokens * rule.values.size()));
      }
    });
  });
  differentiate_gates(rule, params, beta_grads, decay_grads);
  return grads;
}

}  // namespace rollmesh::kernels::cpu
