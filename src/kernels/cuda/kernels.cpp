#include "kernels/cuda/kernels.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>

#include "kernels/cuda/decode_graphs.h"
#include "kernels/reference/differentiate.h"
#include "kernels/rounding.h"

namespace rollmesh::kernels::cuda {
namespace {

Tensor fused_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, NormOptions options) {
  const Tensor input = x.to(at::kFloat).contiguous();
  if (options.centered) return at::layer_norm(input, {x.size(-1)}, weight, bias, options.epsilon);
  return at::rms_norm(input, {x.size(-1)}, weight, options.epsilon);
}

// Copies the batch's keys or values out of the KV cache, as [tokens, heads, size].
Tensor gather_slots(const Tensor& cache, const VarlenBatch& varlen) {
  return cache.transpose(0, 1).index_select(0, varlen.slots);
}

Tensor rows_in(const Tensor& x, const VarlenBatch& varlen) {
  return x.narrow(0, varlen.rows.first, varlen.rows.size);
}

}  // namespace

bool Kernels::choose_fast_path(FastPath path, bool is_supported) const {
  const bool is_fast = is_supported && is_enabled(path);
  ++(is_fast ? usage_of(path).fast : usage_of(path).plain);
  return is_fast;
}

FastPathUsages Kernels::usage() const {
  FastPathUsages usage;
  for (std::size_t path = 0; path < fast_path_names.size(); ++path)
    usage[fast_path_names.at(path)] = usages_.at(path);
  return usage;
}

FastPathUsages fast_path_usages(const kernels::Kernels& kernels) {
  const auto* cuda_kernels = dynamic_cast<const Kernels*>(&kernels);
  return cuda_kernels != nullptr ? cuda_kernels->usage() : FastPathUsages();
}

Tensor Kernels::norm(const Tensor& x, const WeightAndBias& params, NormOptions options) const {
  if (!choose_fast_path(FastPath::norm, options.centered || !params.bias.value.defined()))
    return reference::Kernels::norm(x, params, options);
  return fused_norm(x, params.weight.value, params.bias.value, options);
}

Tensor Kernels::norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& params,
                              NormOptions options, const Tensor& residual_grad) const {
  if (!choose_fast_path(FastPath::norm, !params.bias.value.defined()))
    return reference::Kernels::norm_backward(dy, x, params, options, residual_grad);
  const auto grads = reference::differentiate(
      dy, {x, params.weight.value},
      [&](const auto& inputs) { return fused_norm(inputs[0], inputs[1], {}, options); });
  if (params.weight.grad.defined()) params.weight.grad.add_(grads[1]);
  return residual_grad.defined() ? grads[0].add_(residual_grad) : grads[0];
}

Tensor Kernels::activate(const Tensor& x, ActivationOptions options) const {
  if (!choose_fast_path(FastPath::activation,
                        options.linear == 1 && options.cubic == 0 && options.gated))
    return reference::Kernels::activate(x, options);
  const std::vector<Tensor> halves = x.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

bool Kernels::can_use_flash(const KeyValues& kv) const {
  const int64_t size = kv.keys.size(2);
  return is_enabled(FastPath::attention) && kv.keys.scalar_type() == at::kBFloat16 &&
         size % 8 == 0 && size <= 256;
}

const std::vector<VarlenBatch>& Kernels::cached_varlens(std::span<const Segment> segments,
                                                        int64_t window) const {
  if (!std::ranges::equal(segments, segments_)) {
    segments_.assign(segments.begin(), segments.end());
    varlens_.clear();
  }
  if (!varlens_.contains(window)) varlens_[window] = make_varlen_batches(*this, segments, window);
  return varlens_.at(window);
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          std::span<const Segment> segments, int64_t window) const {
  if (!choose_fast_path(FastPath::attention, can_use_flash(kv)))
    return reference::Kernels::attention(queries, kv, segments, window);
  const Tensor y = empty(queries.sizes(), at::kBFloat16).copy_(queries);
  for (const VarlenBatch& varlen : cached_varlens(segments, window)) {
    const Tensor rows = rows_in(y, varlen);
    rows.copy_(flash_(rows, gather_slots(kv.keys, varlen), gather_slots(kv.values, varlen), varlen,
                      window));
  }
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& queries,
                                           const KeyValues& kv, std::span<const Segment> segments,
                                           int64_t window) const {
  if (!choose_fast_path(FastPath::attention, can_use_flash(kv)))
    return reference::Kernels::attention_backward(dy, queries, kv, segments, window);
  const auto zeros = [&] { return empty(kv.keys.transpose(0, 1).sizes(), at::kFloat).zero_(); };
  AttentionGrads total = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  for (const VarlenBatch& varlen : cached_varlens(segments, window)) {
    const auto grads = reference::differentiate(
        rows_in(dy, varlen),
        {rows_in(queries, varlen), gather_slots(kv.keys, varlen), gather_slots(kv.values, varlen)},
        [&](auto inputs) {
          for (Tensor& input : inputs) input = input.to(at::kBFloat16).contiguous();
          return flash_(inputs[0], inputs[1], inputs[2], varlen, window);
        });
    rows_in(total.queries, varlen).copy_(grads[0]);
    total.keys.index_add_(0, varlen.slots, grads[1]);
    total.values.index_add_(0, varlen.slots, grads[2]);
  }
  return total;
}

ForwardFn Kernels::with_graph_capture(ForwardFn forward, const KeyValues& kv,
                                      std::span<const int64_t> windows) const {
  // Graphs need flash attention. The reference attention uploads indices in the middle of a pass,
  // which cannot be captured.
  if (!capture_ || !can_use_flash(kv)) return forward;
  const auto varlen_forward = [this, forward](std::span<const Segment> segments,
                                              const std::vector<Tensor>& token_inputs,
                                              const VarlenBatchesByWindow& varlens) {
    segments_.assign(segments.begin(), segments.end());
    varlens_ = varlens;
    Tensor output = forward(segments, token_inputs);
    segments_.clear();
    return output;
  };
  const auto graphs = std::make_shared<DecodeGraphs>(
      *this, capture_, std::set(windows.begin(), windows.end()), forward, varlen_forward);
  return [this, forward, graphs](std::span<const Segment> segments,
                                 const std::vector<Tensor>& token_inputs) {
    Tensor output;
    try {
      if (is_enabled(FastPath::graphs)) output = graphs->run(segments, token_inputs);
    } catch (const std::exception& error) {
      segments_.clear();
      disable(FastPath::graphs, error);
    }
    ++(output.defined() ? usage_of(FastPath::graphs).fast : usage_of(FastPath::graphs).plain);
    return output.defined() ? output : forward(segments, token_inputs);
  };
}

void Kernels::optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                             const OptimizerStep& step) const {
  if (parameter.master.numel() == 0) return;
  if (!choose_fast_path(FastPath::optimizer, moments.exp_avg.defined() && step.step_size != 0)) {
    reference::Kernels::optimizer_step(parameter, moments, step);
    return;
  }
  // `step` already includes Adam's bias corrections. The fused operator is given a step count so
  // large that its own corrections are 1.
  constexpr double huge_step_count = 1e7;
  const auto scalar = [&](double value) { return at::full({}, value, parameter.master.options()); };
  const double rate = double{step.step_size} / step.denominator_scale;
  at::_fused_adamw_({parameter.master}, {parameter.grad}, {moments.exp_avg}, {moments.exp_avg_sq},
                    {}, {scalar(huge_step_count)}, rate, 1 - double{step.one_minus_beta1},
                    1 - double{step.one_minus_beta2}, (1 - double{step.decay_factor}) / rate,
                    double{step.epsilon} / step.denominator_scale, /*amsgrad=*/false,
                    /*maximize=*/false, scalar(1 / double{step.gradient_scale}));
  parameter.grad.zero_();
  if (!parameter.value.is_same(parameter.master)) copy_weights(parameter.value, parameter.master);
}

}  // namespace rollmesh::kernels::cuda
