#pragma once

#include <string>
#include <vector>

#include "schema/model/hf_config.h"

namespace rollmesh::schema {

// Returns RoPE's inverse frequencies (`inv_freq`) after any scaling: radians per position, for each
// pair of a head's values. `section` is the key of config.json that holds `rope_type` and
// `rope_theta`.
std::vector<float> rope_frequencies(const HfConfig& config, const std::string& section,
                                    int64_t head_size);

}  // namespace rollmesh::schema
