#pragma once

#include "planner/placed_call.h"

namespace rollmesh::planner {

// Chooses a call's `micro_batch_tokens` and the size of its KV cache, and fills in its memory
// figures. `other_bytes` is the memory that other calls keep on its workers. Throws InputError if a
// pinned size is too small.
void fit_token_counts(PlacedCall& placed, const Workload& workload, int64_t other_bytes);

// Gives each size the largest value that `fit_token_counts` could choose, whatever memory the other
// calls keep.
void fit_largest_token_counts(PlacedCall& placed, const Workload& workload);

}  // namespace rollmesh::planner
