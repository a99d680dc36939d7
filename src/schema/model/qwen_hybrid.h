#pragma once

#include "schema/model/llama_style.h"

// What Qwen3-Next and Qwen3.5 share: layers of gated delta nets between layers of gated attention.
namespace rollmesh::schema::qwen_hybrid {

// Returns the config.json keys that `describe` reads, followed by the family's `own` keys.
std::vector<std::string> config_keys(std::vector<std::string> own);
// The keys of the config.json of a Qwen3.5 that has a vision tower.
std::vector<std::string> multimodal_keys();

// Routed experts, with a shared one that a sigmoid gates.
ExpertsSpec experts(const HfConfig& config, int64_t layer);

// How a family stores a delta net's input projections.
enum class Projections {
  separate,  // in_proj_qkv, in_proj_z, in_proj_b and in_proj_a
  grouped,   // in_proj_qkvz and in_proj_ba, each ordered by key head
};

// Describes the whole model. `feed_forward` gives each layer's second block.
Architecture describe(const HfConfig& config, Projections projections,
                      const std::function<BlockKind(int64_t layer)>& feed_forward);
// Describes a Qwen3.5 that has a vision tower, with or without experts.
Architecture describe_multimodal(const HfConfig& config);

}  // namespace rollmesh::schema::qwen_hybrid
