#pragma once

#include <cstdint>

namespace rollmesh::kernels {

// 2^32 over the golden ratio. The high half of its product with a weight's bits is the draw for
// that weight's stochastic rounding.
inline constexpr std::uint32_t rounding_hash_factor = 0x9e3779b9U;

}  // namespace rollmesh::kernels
