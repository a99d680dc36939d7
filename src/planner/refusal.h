#pragma once

#include "planner/candidate_plan.h"

namespace rollmesh::planner {

// Throws an InputError that says what the smallest draft needs, and which changes were found to
// fit.
[[noreturn]] void refuse(const Problem& problem, const CandidatePlan& smallest);

}  // namespace rollmesh::planner
