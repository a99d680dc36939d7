#include "generate/state_pool.h"

#include <stdexcept>

namespace rollmesh::generate {

std::optional<int64_t> StatePool::try_allocate() {
  if (!free_.empty()) return free_.extract(free_.begin()).value();
  if (touched_ < capacity_) return touched_++;
  if (by_last_use_.empty() || by_last_use_.begin()->first > batch_start_) return std::nullopt;
  return saved_.extract(by_last_use_.extract(by_last_use_.begin()).mapped()).mapped().slot;
}

int64_t StatePool::allocate() {
  const std::optional<int64_t> slot = try_allocate();
  if (!slot) throw std::logic_error("the KV cache has no free state slot");
  return *slot;
}

int64_t StatePool::reuse(int64_t prefix_id) {
  SavedState& state = saved_.at(prefix_id);
  by_last_use_.erase(state.last_use);
  state.last_use = ++clock_;
  by_last_use_[state.last_use] = prefix_id;
  return state.slot;
}

int64_t StatePool::save(int64_t slot, int64_t prefix_id) {
  const std::optional<int64_t> next = has_saved(prefix_id) ? std::nullopt : try_allocate();
  if (!next) return slot;
  saved_[prefix_id] = {slot};
  reuse(prefix_id);
  return *next;
}

}  // namespace rollmesh::generate
