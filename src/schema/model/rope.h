#pragma once

#include <string>
#include <vector>

#include "schema/model/hf_config.h"

namespace rollmesh::schema {

// The radians per position of each pair of a head's values, after any scaling. `section` is the key
// of config.json that holds `rope_type` and `rope_theta`.
std::vector<float> rope_frequencies(const HfConfig& config, const std::string& section,
                                    int64_t head_size);

}  // namespace rollmesh::schema
