#pragma once

#include "kernels/cpu/parallel.h"
#include "kernels/operands.h"

namespace rollmesh::kernels {

// Calls `body` on matching blocks of rows of some tensors. ATen's operations in `body` thus use
// all of a host's threads, even within `Kernels::with_thread_team`. A GPU gets one block.
template <class Body, class... Others>
void for_each_row_block(const Body& body, const Tensor& first, const Others&... others) {
  constexpr int64_t task_values = 32768;
  if (!first.is_cpu() || first.numel() <= task_values) {
    body(first, others...);
    return;
  }
  cpu::parallel_for_blocks(
      first.size(0), ceil_div(task_values * first.size(0), first.numel()), [&](Range rows) {
        body(first.narrow(0, rows.first, rows.size), others.narrow(0, rows.first, rows.size)...);
      });
}

}  // namespace rollmesh::kernels
