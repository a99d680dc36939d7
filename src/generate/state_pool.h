#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/integers.h"

namespace rollmesh::generate {

// Allocates the slots that hold sequences' recurrent states. Slots that no sequence needs keep the
// states of cached prefixes, and the least recently used of those are evicted to make room. A
// prefix is known by the `PagePool::prefix_id` of its last page.
class StatePool {
 public:
  explicit StatePool(int64_t slots) : capacity_(slots) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  // The slots that sequences hold.
  [[nodiscard]] int64_t in_use() const { return touched_ - std::ssize(free_) - std::ssize(saved_); }

  // Starts a batch. A saved state that a batch reads or writes is not evicted during that batch.
  void begin_batch() { batch_start_ = ++clock_; }
  // Must be called only while `in_use` is below the capacity, and before the batch uses a saved
  // state.
  int64_t allocate();
  void release(int64_t slot) { free_.insert(slot); }

  [[nodiscard]] bool has_saved(int64_t prefix_id) const { return saved_.contains(prefix_id); }
  // Returns the slot of a saved state, for the batch to read.
  int64_t reuse(int64_t prefix_id);
  // Keeps a sequence's `slot` as the state after a prefix, and returns a new slot for the sequence.
  // Returns `slot` itself if that state is already saved, or if no other slot is available.
  int64_t save(int64_t slot, int64_t prefix_id);

 private:
  struct SavedState {
    int64_t slot = 0;
    int64_t last_use = 0;
  };

  std::optional<int64_t> try_allocate();

  int64_t capacity_;
  int64_t touched_ = 0;  // the slots that have ever been allocated
  std::set<int64_t> free_;
  std::map<int64_t, SavedState> saved_;     // by prefix id
  std::map<int64_t, int64_t> by_last_use_;  // the prefix ids of `saved_`
  int64_t clock_ = 0;
  int64_t batch_start_ = 0;
};

}  // namespace rollmesh::generate
