#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/json.h"

namespace rollmesh::schema {

// The token ids that top-k and top-p kept when a token was sampled. They are stored as a list or as
// a bitmap, whichever is smaller, since top-p may keep two ids or nearly all.
class SamplingMask {
 public:
  SamplingMask() = default;
  // `kept` has an entry for each id of the vocabulary.
  explicit SamplingMask(std::span<const bool> kept);

  // The serialized form is the 32-bit words, followed by one byte that is 1 for a bitmap.
  static SamplingMask from_bytes(std::span<const std::uint8_t> bytes);
  [[nodiscard]] std::vector<std::uint8_t> to_bytes() const;

  // Sets `kept[id]` to true for each id in the mask, and leaves the other entries as they are.
  void set_kept(std::span<bool> kept) const;

 private:
  bool is_bitmap_ = false;
  std::vector<std::uint32_t> words_;
};

inline void to_json(Json& to, const SamplingMask& from) { to = Json::binary(from.to_bytes()); }
inline void from_json(const Json& from, SamplingMask& to) {
  to = SamplingMask::from_bytes(from.get_binary());
}

}  // namespace rollmesh::schema
