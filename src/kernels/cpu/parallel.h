#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "base/integers.h"
#include "kernels/cpu/prefetch.h"

namespace rollmesh::kernels::cpu {

int64_t thread_count();
// Inside a task of a `parallel_for` with several tasks, the number of the thread that runs it.
int64_t thread_index();

// Runs `body` on this thread, while torch's other threads stand by for its calls of `parallel_for`.
// Those calls then start sooner, and do not wait for a thread that has lost its core. ATen's own
// operations use one thread meanwhile.
void with_thread_team(c10::function_ref<void()> body);

// Runs body(0) to body(tasks - 1) on torch's threads, as `ThreadTeam::run` does. Denormal numbers
// are flushed to zero meanwhile, because softmax produces many and x86 is slow on them.
void parallel_for(int64_t tasks, c10::function_ref<void(int64_t)> body, int64_t unit = 1);

// Splits `total` items into ranges of `block` items, and runs `body` on each through
// `parallel_for`. The ranges do not depend on the number of threads.
void parallel_for_blocks(int64_t total, int64_t block, c10::function_ref<void(Range)> body);

// A reusable buffer for one thread's temporaries, aligned to a cache line. It never shrinks.
template <class T>
class ScratchBuffer {
 public:
  // Returns room for `size` elements. Pointers from earlier calls become invalid if the buffer
  // grows.
  T* get(int64_t size) {
    const std::size_t needed = size + ((cache_line_bytes + sizeof(T) - 1) / sizeof(T));
    if (storage_.size() < needed) storage_.resize(needed);
    void* start = storage_.data();
    std::size_t room = storage_.size() * sizeof(T);
    return static_cast<T*>(std::align(cache_line_bytes, size * sizeof(T), start, room));
  }

 private:
  std::vector<T> storage_;
};

}  // namespace rollmesh::kernels::cpu
