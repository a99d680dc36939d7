#include "generate/page_pool.h"

#include <algorithm>
#include <stdexcept>

namespace rollmesh::generate {

using schema::page_tokens;

int64_t pages_for(int64_t tokens) { return ceil_div(tokens, page_tokens); }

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

// Returns a free page if there is one, and otherwise evicts the least recently used cached page.
int64_t PagePool::allocate() {
  if (!free_.empty()) return free_.extract(free_.begin()).value();
  if (std::ssize(pages_) < capacity_) {
    pages_.emplace_back();
    return std::ssize(pages_) - 1;
  }
  if (evictable_.empty()) throw std::logic_error("the KV cache has no free page");
  const int64_t page = evictable_.extract(evictable_.begin()).mapped();
  if (const std::optional<Key>& key = pages_[page].key) prefix_cache_.erase(*key);
  return page;
}

void PagePool::grow(PageTable& table, int64_t tokens) {
  while (std::ssize(table) < pages_for(tokens)) {
    table.push_back(allocate());
    pages_[table.back()] = {.ref_count = 1};
  }
}

void PagePool::release(PageTable& table, int64_t keep) {
  // Pages are released from the end, so that a cached prefix has its last pages evicted first.
  for (; std::ssize(table) > keep; table.pop_back()) {
    Page& page = pages_[table.back()];
    if (--page.ref_count > 0) continue;
    if (page.key) {
      page.idle_since = ++clock_;
      evictable_[page.idle_since] = table.back();
    } else {
      free_.insert(table.back());
    }
  }
}

PagePool::Key PagePool::key_of(const PageTable& table, Prefix prefix, int64_t index) const {
  // A first page has no parent. The negated adapter number takes its place, and cannot collide with
  // a prefix id, since those are positive.
  Key key = {prefix.cache_scope, index == 0 ? -prefix.adapter : pages_[table[index - 1]].prefix_id};
  std::ranges::copy(prefix.tokens.subspan(index * page_tokens, page_tokens), key.tokens.begin());
  for (const schema::ImageSpan& span : prefix.images) {
    if (intersect(span.tokens, {index * page_tokens, page_tokens}).size > 0)
      key.images.insert(key.images.end(), {span.tokens.first, span.key});
  }
  return key;
}

void PagePool::match_prefix(PageTable& table, Prefix prefix) {
  while (std::ssize(table) < std::ssize(prefix.tokens) / page_tokens) {
    const auto found = prefix_cache_.find(key_of(table, prefix, std::ssize(table)));
    if (found == prefix_cache_.end()) return;
    Page& page = pages_[found->second];
    if (page.ref_count++ == 0) evictable_.erase(page.idle_since);
    table.push_back(found->second);
  }
}

void PagePool::cache_prefix(const PageTable& table, Prefix prefix, int64_t first) {
  for (int64_t index = first; index < std::ssize(prefix.tokens) / page_tokens; ++index) {
    const auto [entry, is_new] =
        prefix_cache_.try_emplace(key_of(table, prefix, index), table[index]);
    Page& page = pages_[table[index]];
    page.prefix_id = is_new ? ++clock_ : pages_[entry->second].prefix_id;
    if (is_new) page.key = entry->first;
  }
}

}  // namespace rollmesh::generate
