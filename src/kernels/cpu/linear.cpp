#include <ATen/ops/add.h>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized_linear.h"
#include "kernels/cpu/token_rows.h"
#include "kernels/row_blocks.h"

// Linear layers on the CPU, with their LoRA factors.
namespace rollmesh::kernels::cpu {
namespace {

// Describes a row-major matrix as a GEMM operand whose `axis` is the depth axis.
GemmOperand summed_over(const Tensor& matrix, int64_t axis) {
  TORCH_CHECK(matrix.size(1) == 1 || matrix.stride(1) == 1, "rows must be contiguous");
  return {.data = matrix.const_data_ptr(),
          .is_bfloat16 = matrix.scalar_type() == at::kBFloat16,
          .depth_is_contiguous = axis == 1,
          .stride = matrix.stride(0),
          .outer = matrix.size(1 - axis)};
}

// Some rows of an operand whose depth axis is contiguous.
GemmOperand narrow(GemmOperand operand, Range rows) {
  const int64_t bytes = rows.first * operand.stride * (operand.is_bfloat16 ? 2 : 4);
  operand.data = static_cast<const std::byte*>(operand.data) + bytes;
  operand.outer = rows.size;
  return operand;
}

// Computes out = addend + x * weight^T, for a weight that is not quantised.
void multiply(const SimdVariant& variant, const GemmOperand& x, const GemmOperand& weight,
              int64_t inputs, MatrixView<const float> addend, MatrixView<float> out) {
  gemm(variant, {.a = weight,
                 .b = x,
                 .depth = inputs,
                 .blocking = forward_blocking(variant),
                 .bfloat16 = weight.is_bfloat16,
                 .out = out,
                 .transposed = true,
                 .addend = addend});
}

}  // namespace

Tensor Kernels::linear(const Tensor& x, const WeightAndBias& params, const Tensor& residual) const {
  const Tensor& weight = params.weight.value;
  Tensor y = empty({x.size(0), weight.size(0)}, at::kFloat);
  const Tensor& bias = params.bias.value;
  Tensor addend = residual;
  if (bias.defined()) addend = residual.defined() ? y : bias.expand_as(y);
  if (bias.defined() && residual.defined())
    for_each_row_block([&](Tensor sum, const Tensor& rows) { at::add_out(sum, rows, bias); }, y,
                       residual);
  const MatrixView<const float> added = {optional_floats(addend),
                                         addend.defined() ? addend.stride(0) : 0};
  const MatrixView<float> out = {y.data_ptr<float>(), y.stride(0)};
  if (params.weight.is_quantized()) {
    const Tensor rounded = empty({x.numel() / block_values, sizeof(QuantizedBlock)}, at::kByte);
    multiply_quantized(variant_, params.weight, TokenRows(x),
                       static_cast<QuantizedBlock*>(rounded.data_ptr()), added, out);
    return y;
  }
  multiply(variant_, summed_over(x, 1), summed_over(weight, 1), x.size(1), added, out);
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
  gemm(variant_, {.a = summed_over(rounded, 1),
                  .b = params.weight.is_quantized()
                           ? summed_over_outputs(view_quantized(params.weight), x.size(1))
                           : summed_over(weight, 0),
                  .depth = dy.size(1),
                  .blocking = input_grad_blocking(variant_),
                  .bfloat16 = bfloat16,
                  .out = {dx.data_ptr<float>(), dx.stride(0)}});
  if (!params.weight.grad.defined()) return dx;
  const MatrixView<float> grad = {params.weight.grad.data_ptr<float>(), weight.size(1)};
  gemm(variant_, {.a = summed_over(rounded, 0),
                  .b = summed_over(x, 0),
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
  multiply(variant_, narrow(summed_over(x, 1), rows), summed_over(lora.a, 1), x.size(1), {},
           {low_rank, ranks});
  for (float& value : std::span(low_rank, rows.size * ranks)) value *= lora.scale;
  Range outputs;
  for (int64_t module = 0; module < std::ssize(lora.widths); ++module) {
    outputs = {outputs.end(), lora.widths[module]};
    float* const out = y.data_ptr<float>() + (rows.first * y.stride(0)) + outputs.first;
    multiply(variant_, {low_rank + (module * rank), false, true, ranks, rows.size},
             narrow(summed_over(lora.b, 1), outputs), rank, {out, y.stride(0)}, {out, y.stride(0)});
  }
}

}  // namespace rollmesh::kernels::cpu
