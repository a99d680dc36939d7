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
// A region takes only address space until its pages are touched.
constexpr std::size_t region_bytes = std::size_t{4} << 30U;

// Tells AddressSanitizer whether `memory` may be accessed. It cannot see the bounds of blocks
// within a region by itself.
void set_accessible([[maybe_unused]] std::span<std::byte> memory,
                    [[maybe_unused]] bool is_accessible) {
#ifdef __SANITIZE_ADDRESS__
  (is_accessible ? __asan_unpoison_memory_region : __asan_poison_memory_region)(memory.data(),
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
    set_accessible(region.memory, true);
    munmap(region.memory.data(), region.memory.size());
  }
}

std::span<std::byte> Arena::allocate(std::size_t bytes) {
  // A size that is a multiple of the cache line gets one more line. Otherwise tensors of equal,
  // round sizes would compete for the same cache sets.
  const std::size_t size = ((bytes / alignment) + 1) * alignment;
  const std::scoped_lock lock(mutex_);
  for (std::size_t index = 0;; ++index) {
    if (index == regions_.size()) {
      const std::span<std::byte> memory = map_region(std::max(size, region_bytes));
      regions_.push_back({memory, {{memory.data(), memory.size()}}});
    }
    auto& free_blocks = regions_[index].free_blocks;
    const auto free_block =
        std::ranges::find_if(free_blocks, [&](const auto& entry) { return entry.second >= size; });
    if (free_block == free_blocks.end()) continue;
    const auto [start, free_bytes] = *free_block;
    free_blocks.erase(free_block);
    if (free_bytes > size) free_blocks.emplace(start + size, free_bytes - size);
    set_accessible({start, size}, false);
    set_accessible({start, bytes}, true);
    return {start, size};
  }
}

void Arena::deallocate(std::span<std::byte> block) {
  const std::scoped_lock lock(mutex_);
  set_accessible(block, false);
  auto& free_blocks = std::ranges::find_if(regions_, [&](const Region& region) {
                        return region.memory.data() <= block.data() &&
                               block.data() < region.memory.data() + region.memory.size();
                      })->free_blocks;
  const auto merge_with_next = [&](auto free_block) {
    const auto next = std::next(free_block);
    if (next != free_blocks.end() && free_block->first + free_block->second == next->first) {
      free_block->second += next->second;
      free_blocks.erase(next);
    }
  };
  const auto free_block = free_blocks.emplace(block.data(), block.size()).first;
  merge_with_next(free_block);
  if (free_block != free_blocks.begin()) merge_with_next(std::prev(free_block));
}

}  // namespace rollmesh
