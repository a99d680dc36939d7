#pragma once

#include <vector>

#include "schema/model/hf_config.h"

namespace rollmesh::schema {

// Radians per position for each of a head's pairs, after the config's scaling.
std::vector<float> rope_frequencies(const HfConfig& config, int64_t head_size);

}  // namespace rollmesh::schema
