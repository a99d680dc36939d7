#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "base/integers.h"

namespace rollmesh::kernels::cpu {

int64_t thread_count();

// Runs body(0) to body(tasks - 1) on torch's threads, each task going to the next free one.
// Denormal numbers count as zero meanwhile: softmax makes many, and x86 is slow on them.
void parallel_for(int64_t tasks, c10::function_ref<void(int64_t)> body);

// The same over `total` items in blocks of `block`, so the cuts do not depend on the threads.
void parallel_blocks(int64_t total, int64_t block, c10::function_ref<void(Range)> body);

// A thread's working memory, aligned to a cache line. It only grows.
template <class T>
class Scratch {
 public:
  // What an earlier call returned is no longer valid.
  T* get(int64_t size) {
    constexpr std::size_t line = 64;
    const std::size_t needed = size + (line / sizeof(T));
    if (storage_.size() < needed) storage_.resize(needed);
    void* start = storage_.data();
    std::size_t room = storage_.size() * sizeof(T);
    return static_cast<T*>(std::align(line, size * sizeof(T), start, room));
  }

 private:
  std::vector<T> storage_;
};

}  // namespace rollmesh::kernels::cpu
