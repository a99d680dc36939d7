#include "generate/pages.h"

#include <algorithm>
#include <stdexcept>

#include "spec/plan.h"

namespace rollmesh::generate {

using spec::page_tokens;

int64_t pages_for(int64_t tokens) { return divide_up(tokens, page_tokens); }

void append_slots(const PageTable& table, int64_t tokens, std::vector<Range>& runs) {
  for (int64_t page = 0; page < pages_for(tokens); ++page) {
    const Range slots = {table[page] * page_tokens,
                         std::min(page_tokens, tokens - (page * page_tokens))};
    if (!runs.empty() && runs.back().end() == slots.first) {
      runs.back().size += slots.size;
    } else {
      runs.push_back(slots);
    }
  }
}

void PagePool::grow(PageTable& table, int64_t tokens) {
  while (std::ssize(table) < pages_for(tokens)) {
    if (in_use() == capacity_) throw std::logic_error("the KV cache has no free page");
    table.push_back(returned_.empty() ? touched_++ : returned_.extract(returned_.begin()).value());
  }
}

void PagePool::release(PageTable& table) {
  returned_.insert(table.begin(), table.end());
  table.clear();
}

}  // namespace rollmesh::generate
