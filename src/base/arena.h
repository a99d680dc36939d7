#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace rollmesh {

// Memory for tensors, in huge pages that stay mapped. malloc gives large blocks back to the system,
// and faulting them in again would be paid in every pass. The lowest free address is used first,
// so the memory ever touched stays close to the most that was live at once.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to a cache line. Throws std::bad_alloc.
  std::span<std::byte> allocate(std::size_t bytes);
  void deallocate(std::span<std::byte> block);

 private:
  struct Region {
    std::span<std::byte> memory;
    std::map<std::byte*, std::size_t> holes;
  };

  std::mutex mutex_;
  std::vector<Region> regions_;
};

}  // namespace rollmesh
