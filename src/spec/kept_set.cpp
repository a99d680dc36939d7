#include "spec/kept_set.h"

#include <algorithm>

#include "base/integers.h"

namespace rollmesh::spec {
namespace {

constexpr std::uint32_t word_bits = 32;

}  // namespace

KeptSet::KeptSet(std::span<const bool> kept)
    : is_bitmap_(std::ranges::count(kept, true) * word_bits > std::ssize(kept)) {
  if (is_bitmap_) words_.resize(divide_up(std::ssize(kept), word_bits));
  for (std::uint32_t id = 0; id < kept.size(); ++id) {
    if (!kept[id]) continue;
    if (is_bitmap_) {
      words_[id / word_bits] |= 1U << (id % word_bits);
    } else {
      words_.push_back(id);
    }
  }
}

void KeptSet::mark(std::span<bool> kept) const {
  if (is_bitmap_) {
    for (std::uint32_t id = 0; id < kept.size(); ++id) {
      kept[id] |= ((words_[id / word_bits] >> (id % word_bits)) & 1U) != 0;
    }
  } else {
    for (const std::uint32_t id : words_) kept[id] = true;
  }
}

}  // namespace rollmesh::spec
