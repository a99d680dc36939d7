#include <ATen/ops/add.h>

#include "kernels/cpu/dense_matrix.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized_linear.h"
#include "kernels/cpu/token_rows.h"
#include "kernels/row_blocks.h"

// Linear layers on the CPU, with their LoRA factors.
namespace rollmesh::kernels::cpu {
namespace {

// Returns what a product that goes into `y` is added to. The sum of a bias and a residual, which
// are both optional, is written to `y`.
MatrixView<const float> prepare_addend(const Tensor& bias, const Tensor& residual,
                                       const Tensor& y) {
  if (!residual.defined()) return {optional_floats(bias), 0};
  if (!bias.defined()) return {residual.data_ptr<float>(), residual.stride(0)};
  for_each_row_block([&](Tensor sum, const Tensor& rows) { at::add_out(sum, rows, bias); }, y,
                     residual);
  return {y.data_ptr<float>(), y.stride(0)};
}

}  // namespace

Tensor Kernels::linear(const Tensor& x, const WeightAndBias& params, const Tensor& residual) const {
  if (!params.weight.is_quantized()) return chunked_linear(x, params, residual, {});
  Tensor y = empty({x.size(0), params.weight.value.size(0)}, at::kFloat);
  const Tensor rounded = empty({x.numel() / block_values, sizeof(QuantizedBlock)}, at::kByte);
  multiply_quantized(
      variant_, params.weight, TokenRows(x), static_cast<QuantizedBlock*>(rounded.data_ptr()),
      prepare_addend(params.bias.value, residual, y), {y.data_ptr<float>(), y.stride(0)});
  return y;
}

Tensor Kernels::chunked_linear(const Tensor& x, const WeightAndBias& params, const Tensor& residual,
                               std::span<const Range> chunks) const {
  // A chunk's product has the bits of a depth block only if `linear` would not split the chunk.
  const auto is_split = [&](Range chunk) { return chunk.size > forward_blocking(variant_).depth; };
  if (params.weight.is_quantized() || std::ranges::any_of(chunks, is_split)) return {};
  Tensor y = empty({x.size(0), params.weight.value.size(0)}, at::kFloat);
  GemmArgs args = forward_product(
      variant_, DenseMatrix::of(x), DenseMatrix::of(params.weight.value),
      prepare_addend(params.bias.value, residual, y), {y.data_ptr<float>(), y.stride(0)});
  args.depth_blocks = chunks;
  gemm(variant_, args);
  return y;
}

Tensor Kernels::linear_backward(const Tensor& dy, const Tensor& x,
                                const WeightAndBias& params) const {
  const Tensor& weight = params.weight.value;
  const bool bfloat16 = params.weight.dtype() == at::kBFloat16;
  const Tensor dx = empty(x.sizes(), at::kFloat);
  // Both products read `dy` again for each block of their columns, so it is rounded only once.
  Tensor rounded = dy;
  if (bfloat16 && dy.scalar_type() == at::kFloat) {
    rounded = empty(dy.sizes(), at::kBFloat16);
    const TokenRows grads(dy);
    auto* const to = static_cast<Bfloat16*>(rounded.data_ptr());
    for_each_row(grads, [&](int64_t row) {
      variant_.to_bfloat16(grads[row], grads.size(), to + (row * grads.size()));
    });
  }
  gemm(variant_, {.a = DenseMatrix::of(rounded).by_rows(),
                  .b = params.weight.is_quantized()
                           ? summed_over_outputs(view_quantized(params.weight), x.size(1))
                           : DenseMatrix::of(weight).by_columns(),
                  .depth = dy.size(1),
                  .blocking = input_grad_blocking(variant_),
                  .bfloat16 = bfloat16,
                  .out = {dx.data_ptr<float>(), dx.stride(0)}});
  if (!params.weight.grad.defined()) return dx;
  const MatrixView<float> grad = {params.weight.grad.data_ptr<float>(), weight.size(1)};
  gemm(variant_, {.a = DenseMatrix::of(rounded).by_columns(),
                  .b = DenseMatrix::of(x).by_columns(),
                  .depth = dy.size(0),
                  .blocking = weight_grad_blocking(variant_),
                  .bfloat16 = bfloat16,
                  .out = grad,
                  .addend = {grad.data, grad.stride}});
  sum_rows_into(TokenRows(dy), params.bias.grad);
  return dx;
}

void Kernels::add_low_rank(const Tensor& x, const Tensor& y, Range rows,
                           const LowRank& lora) const {
  const int64_t rank = lora.rank();
  if (rows.size == 0) return;
  const int64_t ranks = lora.a.size(0);
  thread_local ScratchBuffer<float> scratch;
  float* const low_rank = scratch.get(rows.size * ranks);
  gemm(variant_, forward_product(variant_, DenseMatrix::of(x).narrow(rows), DenseMatrix::of(lora.a),
                                 {}, {low_rank, ranks}));
  for (float& value : std::span(low_rank, rows.size * ranks)) value *= lora.scale;
  Range outputs;
  for (int64_t module = 0; module < std::ssize(lora.widths); ++module) {
    outputs = {outputs.end(), lora.widths[module]};
    float* const out = y.data_ptr<float>() + (rows.first * y.stride(0)) + outputs.first;
    const DenseMatrix own = {low_rank + (module * rank), false, rows.size, rank, ranks};
    gemm(variant_, forward_product(variant_, own, DenseMatrix::of(lora.b).narrow(outputs),
                                   {out, y.stride(0)}, {out, y.stride(0)}));
  }
}

}  // namespace rollmesh::kernels::cpu
