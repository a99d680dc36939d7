#pragma once

#include <functional>
#include <string>
#include <vector>

#include "schema/model/family.h"

// The parts that most families share with Llama: its config keys, module names and layer.
namespace rollmesh::schema::llama_style {

// Returns the config.json keys that this namespace's functions read, followed by the family's `own`
// keys.
std::vector<std::string> config_keys(const std::vector<std::string>& own);

// Returns "model.layers.N." for layer N.
std::string layer_prefix(int64_t layer);

NormSpec rms_norm(const HfConfig& config, std::string module, int64_t width);
// Full attention, with no biases and no RoPE.
AttentionSpec attention(const HfConfig& config, int64_t layer);
// Gives the block the RMS norms q_norm and k_norm.
void add_head_norms(const HfConfig& config, int64_t layer, AttentionSpec& attention);
// A gated MLP with no biases.
MlpSpec mlp(const HfConfig& config, int64_t layer, const std::string& activation_key);
// The embedding, the final norm and the head, with no layers yet.
Architecture without_layers(const HfConfig& config);

using EditLayer = std::function<void(int64_t layer, AttentionSpec&, MlpSpec&)>;

// Describes the whole model, with RoPE and a norm before each block. `edit` is called on each
// layer's specs to apply the family's differences, such as biases or sliding windows.
Architecture describe(const HfConfig& config, const EditLayer& edit);

}  // namespace rollmesh::schema::llama_style
