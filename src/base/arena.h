#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace rollmesh {

// A thread-safe allocator of tensor memory, in huge pages that stay mapped. malloc returns large
// blocks to the system, so every forward pass would pay for their page faults again. The arena uses
// the lowest free address first, which keeps resident memory close to the peak of live memory.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Returns a block of at least `bytes`, aligned to a cache line. Throws std::bad_alloc.
  std::span<std::byte> allocate(std::size_t bytes);
  // `block` must be the whole span that `allocate` returned.
  void deallocate(std::span<std::byte> block);

 private:
  struct Region {
    std::span<std::byte> memory;
    std::map<std::byte*, std::size_t> free_blocks;  // the size of each, by start address
  };

  std::mutex mutex_;
  std::vector<Region> regions_;
};

}  // namespace rollmesh
