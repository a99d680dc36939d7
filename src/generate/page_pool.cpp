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

int64_t PagePool::take() {
  if (!returned_.empty()) return returned_.extract(returned_.begin()).value();
  if (std::ssize(pages_) < capacity_) {
    pages_.emplace_back();
    return std::ssize(pages_) - 1;
  }
  if (idle_.empty()) throw std::logic_error("the KV cache has no free page");
  const int64_t page = idle_.extract(idle_.begin()).mapped();
  if (const std::optional<Key>& key = pages_[page].key) known_.erase(*key);
  return page;
}

void PagePool::grow(PageTable& table, int64_t tokens) {
  while (std::ssize(table) < pages_for(tokens)) {
    table.push_back(take());
    pages_[table.back()] = {.users = 1};
  }
}

void PagePool::release(PageTable& table) {
  // From the end, so that a text loses its last pages first.
  for (; !table.empty(); table.pop_back()) {
    Page& page = pages_[table.back()];
    if (--page.users > 0) continue;
    if (page.key) {
      page.idle_since = ++clock_;
      idle_[page.idle_since] = table.back();
    } else {
      returned_.insert(table.back());
    }
  }
}

PagePool::Key PagePool::key_of(const PageTable& table, Prefix text, int64_t index) const {
  Key key = {text.cache_scope, index == 0 ? -text.adapter : pages_[table[index - 1]].name};
  std::ranges::copy(text.tokens.subspan(index * page_tokens, page_tokens), key.tokens.begin());
  return key;
}

void PagePool::reuse(PageTable& table, Prefix text) {
  while (std::ssize(table) < std::ssize(text.tokens) / page_tokens) {
    const auto found = known_.find(key_of(table, text, std::ssize(table)));
    if (found == known_.end()) return;
    Page& page = pages_[found->second];
    if (page.users++ == 0) idle_.erase(page.idle_since);
    table.push_back(found->second);
  }
}

void PagePool::publish(const PageTable& table, Prefix text, int64_t first) {
  for (int64_t index = first; index < std::ssize(text.tokens) / page_tokens; ++index) {
    const auto [entry, is_new] = known_.try_emplace(key_of(table, text, index), table[index]);
    Page& page = pages_[table[index]];
    page.name = is_new ? ++clock_ : pages_[entry->second].name;
    if (is_new) page.key = entry->first;
  }
}

}  // namespace rollmesh::generate
