#pragma once

#include <cstdint>

namespace rollmesh::kernels {

// The multiplier of Fibonacci hashing: 2^32 divided by the golden ratio. Stochastic rounding
// multiplies a weight's bits by it, and takes the upper 16 of the 32 bits as its random number.
inline constexpr std::uint32_t rounding_hash_factor = 0x9e3779b9U;

}  // namespace rollmesh::kernels
