#pragma once

#include "plan/memory.h"
#include "plan/meshes.h"

namespace rollmesh::plan {

// Lays `generate`, `reference` and `train` out, with the least arithmetic and traffic that fit.
// Throws InputError, with what would help, if nothing does.
spec::Plan fit(const spec::Model& model, const Workload& workload, const Device& device,
               int64_t workers, std::map<std::string, Pins> pins);

}  // namespace rollmesh::plan
