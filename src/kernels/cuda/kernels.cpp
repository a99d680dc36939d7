#include "kernels/cuda/kernels.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>

#include "kernels/cuda/graphs.h"
#include "kernels/reference/differentiate.h"
#include "kernels/rounding.h"

namespace rollmesh::kernels::cuda {
namespace {

Tensor fused_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, NormOptions kind) {
  const Tensor input = x.to(at::kFloat).contiguous();
  if (kind.centered) return at::layer_norm(input, {x.size(-1)}, weight, bias, kind.epsilon);
  return at::rms_norm(input, {x.size(-1)}, weight, kind.epsilon);
}

// As [tokens, heads, size].
Tensor gather_slots(const Tensor& cache, const Varlen& varlen) {
  return cache.transpose(0, 1).index_select(0, varlen.slots);
}

Tensor rows_in(const Tensor& x, const Varlen& varlen) {
  return x.narrow(0, varlen.rows.first, varlen.rows.size);
}

}  // namespace

bool Kernels::takes(Path path, bool suits) const {
  const bool is_fast = suits && works(path);
  ++(is_fast ? usage_of(path).fast : usage_of(path).plain);
  return is_fast;
}

Usage Kernels::usage() const {
  Usage usage;
  for (std::size_t path = 0; path < path_names.size(); ++path)
    usage[path_names.at(path)] = usages_.at(path);
  return usage;
}

Usage find_usage(const kernels::Kernels& kernels) {
  const auto* own = dynamic_cast<const Kernels*>(&kernels);
  return own != nullptr ? own->usage() : Usage();
}

Tensor Kernels::norm(const Tensor& x, const WeightAndBias& affine, NormOptions kind) const {
  if (!takes(Path::norm, kind.centered || !affine.bias.value.defined()))
    return reference::Kernels::norm(x, affine, kind);
  return fused_norm(x, affine.weight.value, affine.bias.value, kind);
}

Tensor Kernels::norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& affine,
                              NormOptions kind, const Tensor& skip) const {
  if (!takes(Path::norm, !affine.bias.value.defined()))
    return reference::Kernels::norm_backward(dy, x, affine, kind, skip);
  const auto grads = reference::differentiate(
      dy, {x, affine.weight.value},
      [&](const auto& inputs) { return fused_norm(inputs[0], inputs[1], {}, kind); });
  if (affine.weight.grad.defined()) affine.weight.grad.add_(grads[1]);
  return skip.defined() ? grads[0].add_(skip) : grads[0];
}

Tensor Kernels::activate(const Tensor& x, ActivationOptions kind) const {
  if (!takes(Path::activation, kind.linear == 1 && kind.cubic == 0 && kind.gated))
    return reference::Kernels::activate(x, kind);
  const std::vector<Tensor> halves = x.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

bool Kernels::can_flash(const KeyValues& kv) const {
  const int64_t size = kv.keys.size(2);
  return works(Path::attention) && kv.keys.scalar_type() == at::kBFloat16 && size % 8 == 0 &&
         size <= 256;
}

const std::vector<Varlen>& Kernels::find_varlens(std::span<const Segment> segments,
                                                 int64_t window) const {
  if (!std::ranges::equal(segments, segments_)) {
    segments_.assign(segments.begin(), segments.end());
    varlens_.clear();
  }
  if (!varlens_.contains(window)) varlens_[window] = list_varlens(*this, segments, window);
  return varlens_.at(window);
}

Tensor Kernels::attention(const Tensor& queries, const KeyValues& kv,
                          std::span<const Segment> segments, int64_t window) const {
  if (!takes(Path::attention, can_flash(kv)))
    return reference::Kernels::attention(queries, kv, segments, window);
  const Tensor y = empty(queries.sizes(), at::kBFloat16).copy_(queries);
  for (const Varlen& varlen : find_varlens(segments, window)) {
    const Tensor rows = rows_in(y, varlen);
    rows.copy_(flash_(rows, gather_slots(kv.keys, varlen), gather_slots(kv.values, varlen), varlen,
                      window));
  }
  return y;
}

AttentionGrads Kernels::attention_backward(const Tensor& dy, const Tensor& queries,
                                           const KeyValues& kv, std::span<const Segment> segments,
                                           int64_t window) const {
  if (!takes(Path::attention, can_flash(kv)))
    return reference::Kernels::attention_backward(dy, queries, kv, segments, window);
  const auto zeros = [&] { return empty(kv.keys.transpose(0, 1).sizes(), at::kFloat).zero_(); };
  AttentionGrads total = {empty(queries.sizes(), at::kFloat), zeros(), zeros()};
  for (const Varlen& varlen : find_varlens(segments, window)) {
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
  // The reference's attention uploads its indices in the middle of a pass.
  if (!capture_ || !can_flash(kv)) return forward;
  const auto indexed = [this, forward](std::span<const Segment> segments,
                                       const std::vector<Tensor>& rows, const Varlens& varlens) {
    segments_.assign(segments.begin(), segments.end());
    varlens_ = varlens;
    Tensor output = forward(segments, rows);
    segments_.clear();
    return output;
  };
  const auto graphs = std::make_shared<Graphs>(
      *this, capture_, std::set(windows.begin(), windows.end()), forward, indexed);
  return
      [this, forward, graphs](std::span<const Segment> segments, const std::vector<Tensor>& rows) {
        Tensor output;
        try {
          if (works(Path::graphs)) output = graphs->run(segments, rows);
        } catch (const std::exception& error) {
          segments_.clear();
          give_up(Path::graphs, error);
        }
        ++(output.defined() ? usage_of(Path::graphs).fast : usage_of(Path::graphs).plain);
        return output.defined() ? output : forward(segments, rows);
      };
}

void Kernels::optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                             const OptimizerStep& step) const {
  if (parameter.master.numel() == 0) return;
  if (!takes(Path::optimizer, moments.mean.defined() && step.rate != 0)) {
    reference::Kernels::optimizer_step(parameter, moments, step);
    return;
  }
  // The step has its corrections of the moments, so the operator is told of so many updates that
  // its own are 1.
  constexpr double countless = 1e7;
  const auto scalar = [&](double value) { return at::full({}, value, parameter.master.options()); };
  const double rate = double{step.rate} / step.square_scale;
  at::_fused_adamw_({parameter.master}, {parameter.grad}, {moments.mean}, {moments.square}, {},
                    {scalar(countless)}, rate, 1 - double{step.mean_weight},
                    1 - double{step.square_weight}, (1 - double{step.decay}) / rate,
                    double{step.epsilon} / step.square_scale, /*amsgrad=*/false, /*maximize=*/false,
                    scalar(1 / double{step.gradient_scale}));
  parameter.grad.zero_();
  if (!parameter.value.is_same(parameter.master)) copy_weights(parameter.value, parameter.master);
}

}  // namespace rollmesh::kernels::cuda
