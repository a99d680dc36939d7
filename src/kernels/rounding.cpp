#include "kernels/rounding.h"

#include <ATen/ops/isnan.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/rounding_hash.h"

namespace rollmesh::kernels {

void copy_weights(const at::Tensor& to, const at::Tensor& from) {
  if (to.scalar_type() != at::kBFloat16 || from.scalar_type() == at::kBFloat16 || to.numel() == 0) {
    to.copy_(from);
    return;
  }
  // The rows are converted in chunks, so that the temporaries fit in a CPU's cache and use little
  // of a GPU's memory.
  const int64_t chunk_values = to.is_cpu() ? 1U << 18U : 1U << 23U;
  const int64_t rows = std::max<int64_t>(1, chunk_values / (to.numel() / to.size(0)));
  for (int64_t first = 0; first < to.size(0); first += rows) {
    const at::Tensor values = from.slice(0, first, first + rows).to(to.device(), at::kFloat);
    const at::Tensor bits = values.view(at::kInt);
    const at::Tensor sum = bits.mul(std::bit_cast<std::int32_t>(rounding_hash_factor));
    sum.bitwise_right_shift_(16).bitwise_and_(0xffff).add_(bits);
    const at::Tensor part = to.slice(0, first, first + rows);
    part.view(at::kShort).copy_(sum.bitwise_right_shift_(16));
    part.masked_fill_(at::isnan(values), std::numeric_limits<float>::quiet_NaN());
  }
}

}  // namespace rollmesh::kernels
