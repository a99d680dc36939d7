#pragma once

#include <string>
#include <vector>

#include "schema/model/hf_config.h"

namespace rollmesh::schema {

// One rotary embedding (RoPE), which rotates pairs of a head's values by angles that grow with the
// token's position.
struct RopeSpec {
  // transformers' `inv_freq`: radians per position, for each pair. The pairs cover the first values
  // of a head, and any other values are not rotated.
  std::vector<float> frequencies;
  float attention_factor = 1;  // multiplies the cosines and the sines
  // Whether pair i is the neighbours 2i and 2i + 1. Otherwise it is the values i and i + pairs.
  bool is_interleaved = false;

  bool operator==(const RopeSpec&) const = default;
};

// In each of the next functions, `section` is the key of config.json that holds `rope_type` and
// `rope_theta`.

// Reads the RoPE of a family that rotates whole heads, and refuses a `partial_rotary_factor`.
RopeSpec read_rope(const HfConfig& config, const std::string& section, int64_t head_size);
// Reads the RoPE of a family that rotates only `partial_rotary_factor` of each head.
RopeSpec read_partial_rope(const HfConfig& config, const std::string& section, int64_t head_size);
// The factor by which DeepSeek's `mscale_all_dim` multiplies the attention scores, or 1.
double yarn_score_factor(const HfConfig& config, const std::string& section);
// Reads `mrope_section`, and returns the axis of each of the RoPE's pairs: 0 for time, 1 for height
// and 2 for width. The axes take turns, until height and width have had their numbers of pairs.
std::vector<int64_t> read_rope_axes(const HfConfig& config, const std::string& section,
                                    const RopeSpec& rope, const std::vector<double>& fallback);

// Returns `config` for a job whose sequences have at most `tokens` tokens.
//
// LongRoPE has one set of frequencies for short sequences and one for long ones. transformers
// chooses by the longest sequence of each batch, so a token's keys would depend on its batch. Here
// a whole job uses one set, which is the long one unless this function says otherwise.
HfConfig with_sequence_limit(const HfConfig& config, int64_t tokens);

}  // namespace rollmesh::schema
