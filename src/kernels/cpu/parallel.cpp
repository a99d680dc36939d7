#include "kernels/cpu/parallel.h"

#include <ATen/Parallel.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <atomic>

#ifndef _OPENMP
#error "at::parallel_for would silently use one thread without OpenMP"
#endif

namespace rollmesh::kernels::cpu {
namespace {

// Makes this thread treat denormal numbers as zero while the object lives. It has no effect outside
// x86.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

int64_t thread_count() { return at::get_num_threads(); }

void parallel_for(int64_t tasks, c10::function_ref<void(int64_t)> body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(tasks, thread_count()), 1, [&](int64_t, int64_t) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  });
}

void parallel_for_blocks(int64_t total, int64_t block, c10::function_ref<void(Range)> body) {
  parallel_for(ceil_div(total, block), [&](int64_t task) {
    body({task * block, std::min(block, total - (task * block))});
  });
}

}  // namespace rollmesh::kernels::cpu
