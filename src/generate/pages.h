#pragma once

#include <set>
#include <vector>

#include "base/integers.h"

namespace rollmesh::generate {

// The pages that hold one sequence's keys, in order of position.
using PageTable = std::vector<int64_t>;

int64_t pages_for(int64_t tokens);

// Appends the slots of a table's first `tokens` to `runs`, with neighbours merged.
void append_slots(const PageTable& table, int64_t tokens, std::vector<Range>& runs);

// The free pages of a KV cache.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : capacity_(pages) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t in_use() const { return touched_ - std::ssize(returned_); }

  // The lowest pages go first: they are often neighbours, and memory above them stays untouched.
  void grow(PageTable& table, int64_t tokens);
  void release(PageTable& table);

 private:
  int64_t capacity_;
  int64_t touched_ = 0;
  std::set<int64_t> returned_;
};

}  // namespace rollmesh::generate
