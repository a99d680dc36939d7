#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/json.h"

namespace rollmesh::schema {

// The ids that top-k and top-p left when a token was drawn. Stored as a list or as a bitmap,
// whichever is smaller, since top-p may keep two ids or nearly all.
class SamplingMask {
 public:
  SamplingMask() = default;
  explicit SamplingMask(std::span<const bool> kept);

  static SamplingMask from_bytes(std::span<const std::uint8_t> bytes);
  [[nodiscard]] std::vector<std::uint8_t> to_bytes() const;

  // Sets the entries of the kept ids to true.
  void mark(std::span<bool> kept) const;

 private:
  bool is_bitmap_ = false;
  std::vector<std::uint32_t> words_;
};

inline void to_json(Json& to, const SamplingMask& from) { to = Json::binary(from.to_bytes()); }
inline void from_json(const Json& from, SamplingMask& to) {
  to = SamplingMask::from_bytes(from.get_binary());
}

}  // namespace rollmesh::schema
