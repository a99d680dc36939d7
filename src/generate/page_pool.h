#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "schema/parallel/placement.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// The KV cache pages of one sequence, in order of position. vLLM calls this a block table.
using PageTable = std::vector<int64_t>;

int64_t pages_for(int64_t tokens);

// Appends the KV slots of a sequence's first `tokens` tokens to `runs`, merging adjacent ranges.
void append_slots(const PageTable& table, int64_t tokens, std::vector<Range>& runs);

// Allocates the pages of a KV cache, with prefix caching. Sequences with a common prefix share its
// full pages. A cached page keeps its contents after its last user releases it, until it is evicted
// to make room.
class PagePool {
 public:
  // The first tokens of a sequence. Two prefixes share pages only if they have the same adapter and
  // the same cache scope, which works like vLLM's `cache_salt`.
  struct Prefix {
    std::span<const schema::TokenId> tokens;
    int64_t adapter = 0;
    int64_t cache_scope = 0;
    std::span<const schema::ImageSpan> images = {};
  };

  explicit PagePool(int64_t pages) : capacity_(pages) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t in_use() const {
    return std::ssize(pages_) - std::ssize(free_) - std::ssize(evictable_);
  }

  // Extends a table until it can hold `tokens` tokens. The lowest free pages are used first,
  // because they are often contiguous and the memory above them stays untouched.
  void grow(PageTable& table, int64_t tokens);
  // Releases a table's pages, except for the first `keep`, and removes them from the table.
  void release(PageTable& table, int64_t keep = 0);

  // Fills an empty table with the longest run of the prefix's full pages that is cached.
  void match_prefix(PageTable& table, Prefix prefix);
  // Adds the prefix's full pages to the prefix cache, from the table's entry `first` on.
  void cache_prefix(const PageTable& table, Prefix prefix, int64_t first);
  // A number that identifies all tokens up to the end of a page that one of those two has handled.
  // It is 0 for any other page.
  [[nodiscard]] int64_t prefix_id(int64_t page) const { return pages_[page].prefix_id; }

 private:
  // Identifies a full page in the prefix cache.
  struct Key {
    int64_t cache_scope = 0;
    int64_t parent = 0;  // the `prefix_id` of the previous page
    std::array<schema::TokenId, schema::page_tokens> tokens = {};
    std::vector<int64_t> images = {};  // the position and the key of each image span on the page

    auto operator<=>(const Key&) const = default;
  };

  struct Page {
    int64_t ref_count = 0;
    int64_t prefix_id = 0;   // identifies all tokens up to this page's end, once it is cached
    std::optional<Key> key;  // set if the prefix cache points to this page
    int64_t idle_since = 0;
  };

  [[nodiscard]] Key key_of(const PageTable& table, Prefix prefix, int64_t index) const;
  int64_t allocate();

  int64_t capacity_;
  std::vector<Page> pages_;  // the pages that have ever been allocated
  std::set<int64_t> free_;
  std::map<Key, int64_t> prefix_cache_;
  std::map<int64_t, int64_t> evictable_;  // cached pages that have no user, by `idle_since`
  int64_t clock_ = 0;                     // a counter that provides both prefix ids and idle times
};

}  // namespace rollmesh::generate
