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
// The RoPE of a layer, for a family whose `rope_parameters` have a section for each layer type.
RopeSpec layer_rope(const HfConfig& config, int64_t layer, int64_t head_size);
// A gated MLP with no biases.
MlpSpec mlp(const HfConfig& config, int64_t layer, const std::string& activation_key);
// The same, for modules whose names start with `prefix`.
MlpSpec gated_mlp(const std::string& prefix, int64_t hidden, int64_t intermediate,
                  ActivationFunction activation);
// Experts with SiLU and a renormalising softmax router, under Qwen's names. The keys hold the
// number of experts, the intermediate size of each, and how many a token gets.
ExpertsSpec experts(const HfConfig& config, int64_t layer, const std::string& count_key,
                    const std::string& size_key,
                    const std::string& top_k_key = "num_experts_per_tok");
// Whether `mlp_only_layers` and `decoder_sparse_step` give a layer experts.
bool has_experts(const HfConfig& config, int64_t layer);
// The embedding, the final norm and the head, with no layers yet.
Architecture without_layers(const HfConfig& config);

using EditLayer = std::function<void(int64_t layer, AttentionSpec&, MlpSpec&)>;

// Describes the whole model, with RoPE and a norm before each block. `edit` is called on each
// layer's specs to apply the family's differences, such as biases or sliding windows.
Architecture describe(const HfConfig& config, const EditLayer& edit);
// The same, for a family that reads its RoPE in another way.
Architecture describe(const HfConfig& config, const RopeSpec& rope, const EditLayer& edit);

// OLMo's layer around `mixer`. The norms follow the blocks, and the QK norms span all heads.
LayerSpec post_norm_layer(const HfConfig& config, int64_t layer, AttentionSpec mixer);

// Applies Granite's multipliers of the embedding, the attention scores, the blocks' outputs and the
// logits to a model that has all its layers.
void apply_multipliers(const HfConfig& config, Architecture& model);
// Returns the keys that `apply_multipliers` reads, followed by the family's `own` keys.
std::vector<std::string> multiplier_keys(std::vector<std::string> own);

// Reads a flag that transformers takes to be true if it is missing, but false if it is null. An
// `HfConfig` cannot tell those two apart, so this throws InputError for both.
bool read_required_flag(const HfConfig& config, const std::string& key);
// Replaces the MLP of every layer from `first_k_dense_replace` on by DeepSeek's kind of experts,
// which have a grouped sigmoid router with a selection bias, and shared experts.
void add_grouped_experts(const HfConfig& config, Architecture& model);
// Returns the keys that `add_grouped_experts` reads, followed by the family's `own` keys.
std::vector<std::string> grouped_experts_keys(std::vector<std::string> own);
// Carries over the multi-token-prediction layers that a checkpoint numbers after the model's own.
void carry_prediction_layers(const HfConfig& config, Architecture& model);

}  // namespace rollmesh::schema::llama_style
