#include "schema/sampling_mask.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/integers.h"

namespace rollmesh::schema {
namespace {

constexpr std::uint32_t word_bits = 32;

}  // namespace

SamplingMask::SamplingMask(std::span<const bool> kept)
    : is_bitmap_(std::ranges::count(kept, true) * word_bits > std::ssize(kept)) {
  if (is_bitmap_) words_.resize(ceil_div(std::ssize(kept), word_bits));
  for (std::uint32_t id = 0; id < kept.size(); ++id) {
    if (!kept[id]) continue;
    if (is_bitmap_) {
      words_[id / word_bits] |= 1U << (id % word_bits);
    } else {
      words_.push_back(id);
    }
  }
}

SamplingMask SamplingMask::from_bytes(std::span<const std::uint8_t> bytes) {
  SamplingMask mask;
  mask.words_.resize(bytes.size() / sizeof(std::uint32_t));
  if (mask.words_.empty()) return mask;
  std::memcpy(mask.words_.data(), bytes.data(), std::span(mask.words_).size_bytes());
  mask.is_bitmap_ = bytes.back() != 0;
  return mask;
}

std::vector<std::uint8_t> SamplingMask::to_bytes() const {
  const auto* first = reinterpret_cast<const std::uint8_t*>(words_.data());
  std::vector<std::uint8_t> bytes(first, first + std::span(words_).size_bytes());
  bytes.push_back(is_bitmap_ ? 1 : 0);
  return bytes;
}

void SamplingMask::set_kept(std::span<bool> kept) const {
  if (is_bitmap_) {
    for (std::uint32_t id = 0; id < kept.size(); ++id) {
      kept[id] |= ((words_.at(id / word_bits) >> (id % word_bits)) & 1U) != 0;
    }
  } else {
    for (const std::uint32_t id : words_) {
      if (id >= kept.size()) throw std::out_of_range("a kept id is outside the vocabulary");
      kept[id] = true;
    }
  }
}

}  // namespace rollmesh::schema
