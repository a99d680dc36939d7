#pragma once

#include <vector>

#include "spec/config.h"

namespace rollmesh::spec {

// Radians per position for each of a head's pairs, after the config's scaling.
std::vector<float> rope_frequencies(const Config& config, int64_t head_size);

}  // namespace rollmesh::spec
