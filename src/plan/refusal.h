#pragma once

#include "plan/draft.h"

namespace rollmesh::plan {

// Throws an InputError that says what the smallest draft needs, and which changes were found to
// fit.
[[noreturn]] void refuse(const Problem& problem, const Draft& smallest);

}  // namespace rollmesh::plan
