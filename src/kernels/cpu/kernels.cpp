#include "kernels/cpu/kernels.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/token_rows.h"

namespace rollmesh::kernels::cpu {
namespace {

// The number of elements in one task of the optimiser, and in one float32 partial sum of squares.
constexpr int64_t optimizer_block = 16384;

}  // namespace

std::string Kernels::name() const { return variant_.name; }

at::Device Kernels::device() const { return at::kCPU; }

bool Kernels::bfloat16_is_faster() const { return cpu::bfloat16_is_faster(variant_); }

// In measurements of the backward pass, a batch of 200 tokens was a tenth slower per token than a
// batch of 512, and a batch of 1,200 was no faster.
int64_t Kernels::efficient_tokens() const { return 512; }

bool Kernels::is_fused() const { return true; }

bool Kernels::is_exact() const { return true; }

void Kernels::with_thread_team(c10::function_ref<void()> body) const {
  cpu::with_thread_team(body);
}

Tensor Kernels::empty(at::IntArrayRef shape, at::ScalarType dtype) const {
  const std::span<std::byte> block =
      arena_->allocate(c10::multiply_integers(shape) * at::elementSize(dtype));
  return at::from_blob(
      block.data(), shape, [arena = arena_, block](void*) { arena->deallocate(block); },
      at::dtype(dtype));
}

Tensor Kernels::norm(const Tensor& x, const WeightAndBias& params, NormOptions options) const {
  const Tensor y = empty(x.sizes(), at::kFloat);
  const TokenRows inputs(x);
  const TokenRows outputs(y);
  const Tensor gain = offset_weight(params.weight.value, options);
  const float* weight = gain.data_ptr<float>();
  const float* bias = optional_floats(params.bias.value);
  for_each_row(inputs, [&](int64_t row) {
    variant_.norm({inputs[row], weight, inputs.size(), options}, bias, outputs[row]);
  });
  return y;
}

Tensor Kernels::norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& params,
                              NormOptions options, const Tensor& residual_grad) const {
  const Tensor dx = empty(x.sizes(), at::kFloat);
  const TokenRows inputs(x);
  const TokenRows grads(dy);
  const TokenRows residual_grads(residual_grad);
  const TokenRows outputs(dx);
  const Tensor gain = offset_weight(params.weight.value, options);
  const float* weight = gain.data_ptr<float>();
  // Each task accumulates the weight's gradient into its own row, and those rows are then added in
  // order, so the result does not depend on the threads.
  const Tensor partial =
      empty({ceil_div(inputs.count(), inputs.rows_per_task()), inputs.size()}, at::kFloat).zero_();
  const TokenRows block_grads(partial);
  for_each_row(inputs, [&](int64_t row) {
    variant_.norm_backward({inputs[row], weight, inputs.size(), options}, grads[row],
                           residual_grads[row], outputs[row],
                           block_grads[row / inputs.rows_per_task()]);
  });
  sum_rows_into(block_grads, params.weight.grad);
  sum_rows_into(grads, params.bias.grad);
  return dx;
}

Tensor Kernels::activate(const Tensor& x, ActivationOptions options) const {
  const Tensor y = empty({x.size(0), x.size(1) / (options.gated ? 2 : 1)}, at::kFloat);
  const TokenRows inputs(x);
  const TokenRows outputs(y);
  for_each_row(outputs, [&](int64_t row) {
    variant_.activate(inputs[row], outputs.size(), options, outputs[row]);
  });
  return y;
}

Tensor Kernels::activate_backward(const Tensor& dy, const Tensor& x,
                                  ActivationOptions options) const {
  const Tensor dx = empty(x.sizes(), at::kFloat);
  const TokenRows grads(dy);
  const TokenRows inputs(x);
  const TokenRows outputs(dx);
  for_each_row(grads, [&](int64_t row) {
    variant_.activate_backward(grads[row], inputs[row], grads.size(), options, outputs[row]);
  });
  return dx;
}

Tensor Kernels::sigmoid_gate(const Tensor& x, const Tensor& gates) const {
  const Tensor y = empty(x.sizes(), at::kFloat);
  const TokenRows inputs(x);
  const TokenRows gate_rows(gates);
  const TokenRows outputs(y);
  for_each_row(outputs, [&](int64_t row) {
    variant_.sigmoid_gate(inputs[row], gate_rows[row], outputs.size(), outputs[row]);
  });
  return y;
}

Tensor Kernels::apply_rope(const Tensor& x, const RopeTable& rope) const {
  const Tensor y = empty(x.sizes(), at::kFloat);
  const TokenRows inputs(x);
  const TokenRows outputs(y);
  const TokenRows cosines(rope.cos);
  const TokenRows sines(rope.sin);
  const int64_t heads = x.size(1);
  const int64_t pairs = rope.pairs();
  const auto rotate = rope.is_interleaved ? variant_.apply_interleaved_rope : variant_.apply_rope;
  parallel_for_blocks(x.size(0), ceil_div(4 * inputs.rows_per_task(), heads), [&](Range tokens) {
    for (int64_t token = tokens.first; token < tokens.end(); ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        const float* const from = inputs.at(token, head);
        float* const to = outputs.at(token, head);
        rotate(from, cosines.at(token, 0), sines.at(token, 0), pairs, to);
        if (2 * pairs < inputs.size())
          std::copy(from + (2 * pairs), from + inputs.size(), to + (2 * pairs));
      }
    }
  });
  return y;
}

Tensor Kernels::sum_squares(const Tensor& x) const {
  const Tensor flat = x.view(-1);
  const float* values = flat.data_ptr<float>();
  std::vector<double> sums(ceil_div(flat.numel(), optimizer_block));
  parallel_for_blocks(flat.numel(), optimizer_block, [&](Range block) {
    sums[block.first / optimizer_block] = variant_.sum_squares(values + block.first, block.size);
  });
  return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
}

void Kernels::optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                             const OptimizerStep& step) const {
  const bool is_rounded = !parameter.value.is_same(parameter.master);
  parallel_for_blocks(parameter.master.numel(), optimizer_block, [&](Range block) {
    const auto part = [&](const Tensor& tensor) {
      return tensor.defined() ? tensor.data_ptr<float>() + block.first : nullptr;
    };
    variant_.optimizer_step({part(parameter.master), part(parameter.grad), part(moments.exp_avg),
                             part(moments.exp_avg_sq), block.size},
                            step);
    if (is_rounded) {
      variant_.to_bfloat16_stochastic(
          part(parameter.master), block.size,
          static_cast<Bfloat16*>(parameter.value.data_ptr()) + block.first);
    }
  });
}

}  // namespace rollmesh::kernels::cpu
