#include "base/arena.h"

#include <sys/mman.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <new>

namespace rollmesh {
namespace {

constexpr std::size_t alignment = 64;
constexpr std::size_t region_bytes = std::size_t{4} << 30U;  // address space only, until touched

// The address sanitizer sees no bounds within a region unless it is told.
void allow([[maybe_unused]] std::span<std::byte> memory, [[maybe_unused]] bool is_allowed) {
#ifdef __SANITIZE_ADDRESS__
  (is_allowed ? __asan_unpoison_memory_region : __asan_poison_memory_region)(memory.data(),
                                                                             memory.size());
#endif
}

std::span<std::byte> map_region(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), bytes};
}

}  // namespace

Arena::~Arena() {
  for (const Region& region : regions_) {
    allow(region.memory, true);
    munmap(region.memory.data(), region.memory.size());
  }
}

std::span<std::byte> Arena::allocate(std::size_t bytes) {
  // The spare line keeps tensors of equal, round sizes out of each other's cache sets.
  const std::size_t size = ((bytes / alignment) + 1) * alignment;
  const std::scoped_lock lock(mutex_);
  for (std::size_t index = 0;; ++index) {
    if (index == regions_.size()) {
      const std::span<std::byte> memory = map_region(std::max(size, region_bytes));
      regions_.push_back({memory, {{memory.data(), memory.size()}}});
    }
    auto& holes = regions_[index].holes;
    const auto hole =
        std::ranges::find_if(holes, [&](const auto& entry) { return entry.second >= size; });
    if (hole == holes.end()) continue;
    const auto [start, room] = *hole;
    holes.erase(hole);
    if (room > size) holes.emplace(start + size, room - size);
    allow({start, size}, false);
    allow({start, bytes}, true);
    return {start, size};
  }
}

void Arena::deallocate(std::span<std::byte> block) {
  const std::scoped_lock lock(mutex_);
  allow(block, false);
  auto& holes = std::ranges::find_if(regions_, [&](const Region& region) {
                  return region.memory.data() <= block.data() &&
                         block.data() < region.memory.data() + region.memory.size();
                })->holes;
  const auto merge_with_next = [&](auto hole) {
    const auto next = std::next(hole);
    if (next != holes.end() && hole->first + hole->second == next->first) {
      hole->second += next->second;
      holes.erase(next);
    }
  };
  const auto hole = holes.emplace(block.data(), block.size()).first;
  merge_with_next(hole);
  if (hole != holes.begin()) merge_with_next(std::prev(hole));
}

}  // namespace rollmesh
