#pragma once

#include "planner/decoding.h"
#include "planner/search_space.h"

namespace rollmesh::planner {

// Returns a lower bound on the predicted step time of the space's candidate plans, in seconds. It
// also holds for those that `uses_host` would add. Its cost grows with the sum of the calls'
// choices, and not with their product.
double lower_bound(const SearchSpace& space, const LengthDistribution& lengths);

}  // namespace rollmesh::planner
