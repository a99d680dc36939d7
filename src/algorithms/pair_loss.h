#pragma once

#include "algorithms/losses.h"

namespace rollmesh::algorithms {

// Builds a loss of the kind `preference` or `ranking`.
std::unique_ptr<train::Loss> make_pair_loss(const LossConfig& config);

}  // namespace rollmesh::algorithms
