#include <charconv>
#include <cmath>

#include "base/error.h"
#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

using llama_style::layer_prefix;
using llama_style::rms_norm;

int64_t size_or_zero(const HfConfig& config, const std::string& key) {
  return config.number_or(key, 0) == 0 ? 0 : config.size(key);
}

// Returns the config with one layer's own size of a head and number of KV heads.
HfConfig gemma4_layer_config(const HfConfig& config, int64_t layer) {
  HfConfig::Values values = config.values();
  // Earlier versions of transformers keep these two keys, and later ones convert them.
  if (config.texts("layer_types")[layer] == "full_attention" && config.has("global_head_dim")) {
    values["head_dim"] = config.size("global_head_dim");
    if (config.flag_or("attention_k_eq_v", false) && config.has("num_global_key_value_heads"))
      values["num_key_value_heads"] = config.size("num_global_key_value_heads");
  }
  const HfConfig overrides = config.section("per_layer_config");
  for (const auto& [key, value] : overrides.values()) {
    int64_t index = no_layer;
    const std::string name = std::from_chars(key.data(), key.data() + key.size(), index).ptr;
    if (name != ".head_dim" && name != ".num_key_value_heads")
      overrides.refuse(key, "head_dim and num_key_value_heads");
    if (index == layer) values[name.substr(1)] = value;
  }
  return HfConfig(std::move(values));
}

AttentionSpec gemma4_attention(const HfConfig& config, int64_t layer, int64_t window) {
  AttentionSpec attention = llama_style::attention(gemma4_layer_config(config, layer), layer);
  attention.window = window;
  attention.scale = 1;
  attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
  llama_style::add_head_norms(config, layer, attention);
  attention.value_norm = rms_norm(config, "", attention.head_size);
  attention.values_are_keys = window == 0 && config.flag_or("attention_k_eq_v", false);
  if (attention.values_are_keys) attention.qkv.modules.pop_back();
  return attention;
}

// Makes the next layer's attention read the keys and values of the last layer of its kind that has
// its own. Checkpoints may still hold the weights that it then has no use for.
void share_keys(const HfConfig& config, Architecture& model, AttentionSpec& attention) {
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const auto& source = std::get<AttentionSpec>(model.layers[layer].blocks.front().kind);
    if (source.kv_source || source.window != attention.window) continue;
    const bool fits =
        source.head_size == attention.head_size && source.kv_heads == attention.kv_heads;
    attention.kv_source = fits ? std::optional(layer) : std::nullopt;
  }
  if (!attention.kv_source)
    config.refuse("num_kv_shared_layers", "layers that follow an unshared one of their kind");
  attention.qkv.modules.resize(1);
  attention.key_norm = attention.value_norm = std::nullopt;
  attention.values_are_keys = false;
  for (const char* name :
       {"k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"})
    model.ignored_tensors.push_back(concat(".layers.", model.layers.size(), ".self_attn.", name));
}

// The MLP, and beside it any experts. The two then have norms of their own.
BlockSpec gemma4_feed_forward(const HfConfig& config, int64_t layer, const MlpSpec& mlp) {
  const std::string prefix = layer_prefix(layer);
  const auto norm = [&](const char* name) { return rms_norm(config, prefix + name, mlp.hidden); };
  BlockSpec block = {.kind = mlp};
  block.output_norm = norm("post_feedforward_layernorm");
  if (!config.flag_or("enable_moe_block", false)) {
    block.input_norm = norm("pre_feedforward_layernorm");
    return block;
  }
  ExpertsSpec experts =
      llama_style::experts(config, layer, "num_experts", "moe_intermediate_size", "top_k_experts");
  experts.module = prefix + "experts";
  experts.original_up = experts.original_down = {};
  experts.activation = mlp.activation;
  experts.router.module = prefix + "router.proj";
  experts.router.expert_scales = prefix + "router.per_expert_scale";
  experts.router.norm_gain = prefix + "router.scale";
  experts.router.norm_epsilon = config.number("rms_norm_eps");
  experts.input_norm = norm("pre_feedforward_layernorm_2");
  experts.output_norm = norm("post_feedforward_layernorm_2");
  experts.shared = {.mlp = mlp};
  experts.shared->input_norm = norm("pre_feedforward_layernorm");
  experts.shared->output_norm = norm("post_feedforward_layernorm_1");
  block.kind = experts;
  return block;
}

void add_per_layer_inputs(const HfConfig& config, int64_t width, Architecture& model) {
  PerLayerInputSpec& inputs = model.per_layer_inputs.emplace();
  inputs.table = "model.embed_tokens_per_layer";
  inputs.rows = config.size("vocab_size_per_layer_input");
  inputs.projection = "model.per_layer_model_projection";
  inputs.norm = rms_norm(config, "model.per_layer_projection_norm", width);
  if (inputs.rows < config.size("vocab_size"))
    config.refuse("vocab_size_per_layer_input", "a row for each of the vocab_size tokens");
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const std::string prefix = layer_prefix(layer);
    MlpSpec mlp = {model.hidden,
                   width,
                   {{prefix + "per_layer_input_gate"}},
                   {{prefix + "per_layer_projection"}}};
    mlp.activation = read_activation(config, "hidden_activation");
    mlp.gates_per_layer_input = true;
    const NormSpec norm = rms_norm(config, prefix + "post_per_layer_input_norm", model.hidden);
    model.layers[layer].blocks.push_back({.kind = mlp, .output_norm = norm});
  }
}

Architecture describe_gemma4(const HfConfig& config) {
  if (config.has("use_bidirectional_attention") &&
      config.text("use_bidirectional_attention") != "vision")
    config.refuse("use_bidirectional_attention", "causal attention over text");
  Architecture model = llama_style::without_layers(config);
  model.embedding_scale = std::sqrt(real(model.hidden));
  model.rounds_embedding_scale = true;
  model.logit_cap = read_logit_cap(config);

  const std::vector<int64_t> windows = read_windows(config);
  const int64_t first_shared = std::ssize(windows) - size_or_zero(config, "num_kv_shared_layers");
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    AttentionSpec attention = gemma4_attention(config, layer, windows[layer]);
    attention.rope = model.add_rope(llama_style::layer_rope(config, layer, attention.head_size));
    MlpSpec mlp = llama_style::mlp(config, layer, "hidden_activation");
    if (layer >= first_shared) {
      share_keys(config, model, attention);
      if (config.flag_or("use_double_wide_mlp", false)) mlp.intermediate *= 2;
    }
    const NormSpec before = rms_norm(config, layer_prefix(layer) + "input_layernorm", model.hidden);
    const NormSpec after =
        rms_norm(config, layer_prefix(layer) + "post_attention_layernorm", model.hidden);
    const BlockSpec feed_forward = gemma4_feed_forward(config, layer, mlp);
    model.layers.push_back({{{before, attention, after}, feed_forward}});
  }
  if (const int64_t width = size_or_zero(config, "hidden_size_per_layer_input"); width > 0)
    add_per_layer_inputs(config, width, model);
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer)
    model.layers[layer].blocks.back().residual_scale = layer_prefix(layer) + "layer_scalar";
  return model;
}

}  // namespace

// The language model of Gemma 4.
Family gemma4() {
  return {"gemma4_text", "Gemma4ForCausalLM", /*classifier_class=*/"", describe_gemma4,
          llama_style::config_keys(
              {"hidden_activation", "attention_bias", "layer_types", "sliding_window",
               "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config",
               "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v",
               "num_kv_shared_layers", "use_double_wide_mlp", "hidden_size_per_layer_input",
               "vocab_size_per_layer_input", "enable_moe_block", "num_experts", "top_k_experts",
               "moe_intermediate_size"})};
}

}  // namespace rollmesh::schema::families
