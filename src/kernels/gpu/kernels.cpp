#include "kernels/gpu/kernels.h"

#include <numeric>

#include "kernels/rounding_hash.h"

namespace rollmesh::kernels::gpu {
namespace {

Runtime::MakeGrid blocks_of_rows(int64_t rows, int64_t width) {
  return [=](const Tile& tile) { return Grid{rows, ceil_div(width, tile.at("block"))}; };
}

}  // namespace

Tensor Kernels::activate(const Tensor& x, ActivationOptions options) const {
  const int64_t width = x.size(1) / (options.gated ? 2 : 1);
  const Tensor y = empty({x.size(0), width}, x.scalar_type());
  runtime_->launch("activation.activate", "elementwise", blocks_of_rows(x.size(0), width),
                   {{"x", x.contiguous()},
                    {"y", y},
                    {"width", Size{width}},
                    {"linear", options.linear},
                    {"cubic", options.cubic},
                    {"limit", options.limit},
                    {"gated", Constant{options.gated ? 1 : 0}},
                    {"clamped", Constant{options.limit > 0 ? 1 : 0}}});
  return y;
}

Tensor Kernels::activate_backward(const Tensor& dy, const Tensor& x,
                                  ActivationOptions options) const {
  const Tensor dx = empty(x.sizes(), x.scalar_type());
  runtime_->launch("activation.activate_backward", "elementwise",
                   blocks_of_rows(dy.size(0), dy.size(1)),
                   {{"dy", dy.contiguous()},
                    {"x", x.contiguous()},
                    {"dx", dx},
                    {"width", Size{dy.size(1)}},
                    {"linear", options.linear},
                    {"cubic", options.cubic},
                    {"limit", options.limit},
                    {"gated", Constant{options.gated ? 1 : 0}},
                    {"clamped", Constant{options.limit > 0 ? 1 : 0}}});
  return dx;
}

Tensor Kernels::sigmoid_gate(const Tensor& x, const Tensor& gates) const {
  TORCH_CHECK(x.sizes() == gates.sizes() && (gates.size(-1) == 1 || gates.stride(-1) == 1));
  const Tensor y = empty(x.sizes(), x.scalar_type());
  const int64_t width = c10::multiply_integers(x.sizes().slice(1));
  runtime_->launch("activation.sigmoid_gate", "elementwise", blocks_of_rows(x.size(0), width),
                   {{"x", x.contiguous()},
                    {"gates", gates},
                    {"y", y},
                    {"width", Size{width}},
                    {"token_stride", Size{gates.stride(0)}},
                    {"head_stride", Size{gates.dim() == 3 ? gates.stride(1) : 0}},
                    {"size", Constant{x.size(-1)}}});
  return y;
}

void Kernels::cap_logits(const Tensor& logits, float cap) const {
  runtime_->launch("activation.soft_cap", "elementwise",
                   blocks_of_rows(logits.size(0), logits.size(1)),
                   {{"x", logits},
                    {"width", Size{logits.size(1)}},
                    {"stride", Size{logits.stride(0)}},
                    {"cap", cap}});
}

void Kernels::copy_all(std::span<const Copy> copies) const {
  constexpr int64_t max_programs_per_copy = 512;
  std::vector<int64_t> table;
  int64_t largest = 0;
  for (const auto& [to, from] : copies) {
    if (to.dtype() != from.dtype() || !to.is_contiguous() || !from.is_contiguous()) {
      to.copy_(from);
      continue;
    }
    TORCH_CHECK(to.sizes() == from.sizes());
    table.insert(table.end(),
                 {address_of(to), address_of(from), static_cast<int64_t>(to.nbytes())});
    largest = std::max(largest, table.back());
  }
  if (largest == 0) return;
  const bool is_aligned =
      std::reduce(table.begin(), table.end(), int64_t{0}, std::bit_or()) % 16 == 0;
  runtime_->launch("copies.copy_all", "copy",
                   [&](const Tile& tile) {
                     return Grid{
                         std::min(ceil_div(largest, tile.at("block")), max_programs_per_copy),
                         std::ssize(table) / 3};
                   },
                   {{"copies", upload(table)}, {"alignment", Constant{is_aligned ? 16 : 1}}});
}

void Kernels::optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                             const OptimizerStep& step) const {
  const int64_t count = parameter.master.numel();
  runtime_->launch(
      "optimizer.optimizer_step", "elementwise",
      [&](const Tile& tile) { return Grid{ceil_div(count, tile.at("block"))}; },
      {{"master", parameter.master},
       {"grad", parameter.grad},
       {"exp_avg", moments.exp_avg},
       {"exp_avg_sq", moments.exp_avg_sq},
       {"rounded", parameter.value.is_same(parameter.master) ? Tensor() : parameter.value},
       {"count", Size{count}},
       {"gradient_scale", step.gradient_scale},
       {"decay_factor", step.decay_factor},
       {"step_size", step.step_size},
       {"one_minus_beta1", step.one_minus_beta1},
       {"one_minus_beta2", step.one_minus_beta2},
       {"denominator_scale", step.denominator_scale},
       {"epsilon", step.epsilon},
       {"hash_factor", Constant{rounding_hash_factor}}});
}

}  // namespace rollmesh::kernels::gpu
