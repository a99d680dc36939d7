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

// The pages that hold one sequence's keys, in order of position.
using PageTable = std::vector<int64_t>;

int64_t pages_for(int64_t tokens);

// Appends the slots of a table's first `tokens` to `runs`, with neighbours merged.
void append_slots(const PageTable& table, int64_t tokens, std::vector<Range>& runs);

// The pages of a KV cache. Sequences that begin alike share those of their beginning, and such a
// page keeps its keys after its last user has gone, until another sequence needs its room.
class PagePool {
 public:
  // Texts share pages only if they have the same adapter and the same cache scope.
  struct Prefix {
    std::span<const schema::TokenId> tokens;
    int64_t adapter = 0;
    int64_t cache_scope = 0;
  };

  explicit PagePool(int64_t pages) : capacity_(pages) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t in_use() const {
    return std::ssize(pages_) - std::ssize(returned_) - std::ssize(idle_);
  }

  // The lowest pages go first: they are often neighbours, and memory above them stays untouched.
  void grow(PageTable& table, int64_t tokens);
  void release(PageTable& table);

  // Fills an empty table with the whole pages that are known of the text's beginning.
  void reuse(PageTable& table, Prefix text);
  // Offers the table's whole pages of the text, from `first` on, for reuse.
  void publish(const PageTable& table, Prefix text, int64_t first);

 private:
  struct Key {
    int64_t cache_scope = 0;
    int64_t prefix = 0;  // the name of all that comes before the page
    std::array<schema::TokenId, schema::page_tokens> tokens = {};

    auto operator<=>(const Key&) const = default;
  };

  struct Page {
    int64_t users = 0;
    int64_t name = 0;        // of the text up to its end, once it is published
    std::optional<Key> key;  // if it is the one that `known_` has for that text
    int64_t idle_since = 0;
  };

  [[nodiscard]] Key key_of(const PageTable& table, Prefix text, int64_t index) const;
  int64_t take();

  int64_t capacity_;
  std::vector<Page> pages_;  // those that have been touched
  std::set<int64_t> returned_;
  std::map<Key, int64_t> known_;
  std::map<int64_t, int64_t> idle_;  // known pages with no user, by when that was
  int64_t clock_ = 0;
};

}  // namespace rollmesh::generate
