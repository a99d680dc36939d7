#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"

// A head's matrix is too small to share among threads, so each thread takes whole heads. A GEMM
// that a thread starts runs on that thread alone.
namespace rollmesh::kernels::cpu {
namespace {

constexpr GemmBlocking head_blocking = {.depth = 512, .packed_floats = int64_t{64} * 1024};

// One matrix of a tensor with three dimensions, without the cost of a view.
GemmOperand head_operand(const Tensor& tensor, int64_t head, int64_t head_axis,
                         int64_t depth_axis) {
  const int64_t outer_axis = 3 - head_axis - depth_axis;
  const bool depth_is_contiguous = tensor.stride(depth_axis) == 1;
  TORCH_CHECK(depth_is_contiguous || tensor.stride(outer_axis) == 1 || tensor.size(outer_axis) == 1,
              "one axis of a matrix must be contiguous");
  return {.data = static_cast<const std::byte*>(tensor.const_data_ptr()) +
                  (head * tensor.stride(head_axis) * tensor.element_size()),
          .is_bfloat16 = tensor.scalar_type() == at::kBFloat16,
          .depth_is_contiguous = depth_is_contiguous,
          .stride = tensor.stride(depth_is_contiguous ? outer_axis : depth_axis),
          .outer = tensor.size(outer_axis)};
}

}  // namespace

Tensor Kernels::head_linear(const Tensor& x, const Tensor& weight) const {
  Tensor y = empty({x.size(0), x.size(1), weight.size(1)}, at::kFloat);
  if (y.numel() == 0) return y;
  auto* const outputs = y.data_ptr<float>();
  parallel_for(x.size(1), [&](int64_t head) {
    const GemmOperand matrix = head_operand(weight, head, 0, 2);
    const GemmOperand rows = head_operand(x, head, 1, 2);
    // The weights are read in place if their depth axis is contiguous, and are packed otherwise.
    const bool in_place = matrix.depth_is_contiguous;
    gemm_on_this_thread(variant_, {.a = in_place ? matrix : rows,
                                   .b = in_place ? rows : matrix,
                                   .depth = x.size(2),
                                   .blocking = head_blocking,
                                   .bfloat16 = matrix.is_bfloat16,
                                   .out = {outputs + (head * y.stride(1)), y.stride(0)},
                                   .transposed = in_place});
  });
  return y;
}

void Kernels::add_head_linear_grad(const Tensor& dy, const Tensor& x,
                                   const Parameter& weight) const {
  if (x.size(0) == 0) return;
  const bool is_transposed = weight.grad.stride(2) != 1;
  auto* const grads = weight.grad.data_ptr<float>();
  parallel_for(x.size(1), [&](int64_t head) {
    const MatrixView<float> grad = {grads + (head * weight.grad.stride(0)),
                                    weight.grad.stride(is_transposed ? 2 : 1)};
    gemm_on_this_thread(variant_, {.a = head_operand(is_transposed ? x : dy, head, 1, 0),
                                   .b = head_operand(is_transposed ? dy : x, head, 1, 0),
                                   .depth = x.size(0),
                                   .blocking = head_blocking,
                                   .bfloat16 = weight.value.scalar_type() == at::kBFloat16,
                                   .out = grad,
                                   .addend = {grad.data, grad.stride}});
  });
}

}  // namespace rollmesh::kernels::cpu
