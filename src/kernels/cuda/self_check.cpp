#include "kernels/cuda/self_check.h"

#include <ATen/ops/arange.h>

#include "base/error.h"
#include "kernels/cuda/kernels.h"
#include "kernels/rounding.h"

namespace rollmesh::kernels::cuda {
namespace {

// Runs one operation on fixed inputs, and returns the tensors to compare between implementations.
using Trial = std::vector<Tensor> (*)(const kernels::Kernels&);

// Deterministic, random-looking values. torch's generator is not used, so the user's random state
// is unchanged.
Tensor make_values(const kernels::Kernels& kernels, at::IntArrayRef shape, double seed) {
  return at::arange(c10::multiply_integers(shape), at::kDouble)
      .add_(seed)
      .square_()
      .sin_()
      .view(shape)
      .to(kernels.device(), at::kFloat);
}

// Runs attention forward and backward on a prompt packed with two of its samples, and on one decode
// step of both samples. Each case runs with and without a sliding window.
std::vector<Tensor> try_attention(const kernels::Kernels& kernels) {
  const Tensor cache = make_values(kernels, {2, 2, 330, 64}, 1).to(at::kBFloat16);
  const std::vector<Segment> packed = {{{0, 140}, {{0, 140}}},
                                       {{140, 150}, {{0, 140}, {160, 150}}},
                                       {{290, 10}, {{0, 140}, {320, 10}}}};
  const std::vector<Segment> decoded = {{{0, 1}, packed[1].keys}, {{1, 1}, packed[2].keys}};
  std::vector<Tensor> results;
  for (const std::vector<Segment>& segments : {packed, decoded}) {
    const Tensor queries = make_values(kernels, {segments.back().queries.end(), 6, 64}, 0.5) * 4;
    for (const int64_t window : {0, 7}) {
      const KeyValues kv = {cache[0], cache[1]};
      const AttentionGrads grads =
          kernels.attention_backward(queries.flip(0), queries, kv, segments, window);
      results.insert(results.end(), {kernels.attention(queries, kv, segments, window),
                                     grads.queries, grads.keys, grads.values});
    }
  }
  return results;
}

std::vector<Tensor> try_norm(const kernels::Kernels& kernels) {
  const Tensor x = make_values(kernels, {9, 3, 40}, 2).narrow(1, 0, 2);
  const Tensor weight = make_values(kernels, {40}, 3);
  const WeightAndBias params = {{weight, weight, weight.clone()}};
  std::vector<Tensor> results = {params.weight.grad};
  for (const NormOptions options : {NormOptions{false, 0.01F}, NormOptions{true, 0.01F}}) {
    results.insert(results.end(), {kernels.norm(x, params, options),
                                   kernels.norm_backward(x.flip(0), x, params, options, x)});
  }
  return results;
}

std::vector<Tensor> try_activation(const kernels::Kernels& kernels) {
  const Tensor x = make_values(kernels, {9, 40}, 4) * 5;
  const Tensor y = kernels.activate(x, {.gated = true});
  return {y, kernels.activate_backward(y, x, {.gated = true})};
}

std::vector<Tensor> try_optimizer(const kernels::Kernels& kernels) {
  // `state` holds the master weights, the gradient, the two moments and the bfloat16 weights.
  std::vector<Tensor> state = make_values(kernels, {4, 1000}, 5).unbind();
  state.push_back(state[0].to(at::kBFloat16));
  kernels.optimizer_step({state[4], state[0], state[1]}, {state[2], state[3].abs_()},
                         {.gradient_scale = 0.5F,
                          .decay_factor = 0.9F,
                          .step_size = 0.1F,
                          .one_minus_beta1 = 0.1F,
                          .one_minus_beta2 = 0.001F,
                          .denominator_scale = 3,
                          .epsilon = 0.1F});
  // Master weights that differ in their last bits are rounded differently, so the bfloat16 weights
  // are returned as their difference from the rounding of this run's own master weights.
  const Tensor rounded = state.back().clone();
  copy_weights(rounded, state[0]);
  state.back() = state.back() - rounded;
  return state;
}

}  // namespace

void require_close(const std::vector<Tensor>& found, const std::vector<Tensor>& expected,
                   double tolerance) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    const Tensor target = expected[index].to(at::kFloat);
    const auto error = (found.at(index).to(at::kFloat) - target).abs().max().item<double>();
    const bool is_close = error <= tolerance * target.abs().max().item<double>();
    if (!is_close) throw std::runtime_error(concat("a result is off by ", error));
  }
}

void Kernels::disable(FastPath path, const std::exception& error) const {
  const std::string_view reason = error.what();
  usage_of(path).failure = concat(fast_path_names.at(static_cast<std::size_t>(path)),
                                  " fails its check (", reason.substr(0, reason.find('\n')), ")");
  warn_(usage_of(path).failure + ", so the slower reference runs in its place.");
}

void Kernels::self_check() const {
  struct Case {
    FastPath path;
    Trial trial;
    double tolerance;
  };
  const reference::Kernels reference_kernels(device());
  for (const auto& [path, trial, tolerance] :
       {Case{FastPath::attention, try_attention, 0.04}, Case{FastPath::norm, try_norm, 1e-4},
        Case{FastPath::activation, try_activation, 1e-4},
        Case{FastPath::optimizer, try_optimizer, 1e-4}}) {
    try {
      require_close(trial(*this), trial(reference_kernels), tolerance);
    } catch (const std::exception& error) {
      disable(path, error);
    }
  }
  for (FastPathUsage& usage : usages_) usage.fast = usage.plain = 0;
}

}  // namespace rollmesh::kernels::cuda
