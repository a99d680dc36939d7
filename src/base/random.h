#pragma once

#include <cstdint>
#include <initializer_list>

namespace rollmesh {

// A counter-based random number generator: returns a uniform number in [0, 1) that depends only on
// `counters`. The result is the same on every worker, whatever was sampled before.
double uniform(std::initializer_list<std::int64_t> counters);

}  // namespace rollmesh
