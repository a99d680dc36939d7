#pragma once

#include <cstdint>
#include <initializer_list>

namespace rollmesh {

// A number in [0, 1) that depends on the counters and on nothing else, so a draw is the same
// whichever worker makes it and whatever was drawn before.
double uniform(std::initializer_list<std::int64_t> counters);

}  // namespace rollmesh
