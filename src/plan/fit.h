#pragma once

#include "plan/memory.h"
#include "plan/meshes.h"

namespace rollmesh::plan {

enum class Work { generate, score, train };

// A call that uses a model.
struct Call {
  std::string name;
  Work work = Work::score;
  spec::Model model;
  Pins pins;
  std::string holder;  // the earlier call that trains the weights which it reads, if there is one
  bool lags = false;   // it reads a copy of those in any placement
  bool is_early = false;  // it is done and gone before the others load
  // Above 0, the workers' platform computes the model, which takes this much and cannot be split.
  int64_t foreign_bytes = 0;
};

// Lays the calls out, with the least arithmetic and traffic that fit. Unless pinned, the first has
// all workers, and the others are placed as their holder is, or else as the first.
// Throws InputError, with what would help, if nothing fits.
spec::Plan fit(const std::vector<Call>& calls, const Workload& workload, const Device& device,
               int64_t workers);

}  // namespace rollmesh::plan
