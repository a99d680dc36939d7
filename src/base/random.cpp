#include "base/random.h"

namespace rollmesh {
namespace {

// One step of SplitMix64: a bijection in which every input bit affects every output bit.
std::uint64_t mix(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace

double uniform(std::initializer_list<std::int64_t> counters) {
  std::uint64_t state = 0;
  for (const std::int64_t counter : counters) {
    state = mix(mix(state) ^ static_cast<std::uint64_t>(counter));
  }
  // The top 53 bits, which a double holds exactly, are scaled to [0, 1).
  return static_cast<double>(state >> 11U) * 0x1p-53;
}

}  // namespace rollmesh
