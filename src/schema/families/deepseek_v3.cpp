#include <cmath>

#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

LatentAttentionSpec deepseek_attention(const HfConfig& config, int64_t layer) {
  // These two norms do not use `rms_norm_eps`.
  constexpr double epsilon = 1e-6;
  const std::string prefix = llama_style::layer_prefix(layer) + "self_attn.";
  const bool has_bias = config.flag_or("attention_bias", false);
  LatentAttentionSpec attention = {.query = {{prefix + "q_proj"}},
                                   .kv_down = {{prefix + "kv_a_proj_with_mqa"}, has_bias},
                                   .latent_norm = {prefix + "kv_a_layernorm", 0, epsilon},
                                   .kv_up = {{prefix + "kv_b_proj"}},
                                   .output = {{prefix + "o_proj"}, has_bias}};
  attention.hidden = config.size("hidden_size");
  attention.heads = config.size("num_attention_heads");
  attention.content_size = config.size("qk_nope_head_dim");
  attention.rope_size = config.size("qk_rope_head_dim");
  attention.value_size = config.size("v_head_dim");
  attention.latent_norm.width = config.size("kv_lora_rank");
  attention.scale = yarn_score_factor(config, "rope_parameters") /
                    std::sqrt(real(attention.content_size + attention.rope_size));
  if (const int64_t rank = config.size_or("q_lora_rank", 0); rank > 0) {
    attention.query = {{prefix + "q_a_proj"}, has_bias};
    attention.query_up = {{prefix + "q_a_layernorm", rank, epsilon}, {{prefix + "q_b_proj"}}};
  }
  return attention;
}

Architecture describe_deepseek_v3(const HfConfig& config) {
  const int64_t heads = config.size("num_attention_heads");
  if (config.size_or("num_key_value_heads", heads) != heads)
    config.refuse("num_key_value_heads", "as many as num_attention_heads");
  const int64_t rope_size = config.size("qk_rope_head_dim");
  if (rope_size % 2 != 0) config.refuse("qk_rope_head_dim", "even sizes");
  if (config.size_or("head_dim", rope_size) != rope_size)
    config.refuse("head_dim", "the value of qk_rope_head_dim");
  // The makers' code reads these keys. transformers computes only these values, whatever they say.
  for (const auto& [key, value] :
       {std::pair{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}}) {
    if (config.has(key) && config.text(key) != value) config.refuse(key, value);
  }
  if (config.size_or("moe_layer_freq", 1) != 1) config.refuse("moe_layer_freq", "1");

  RopeSpec rope = read_rope(config, "rope_parameters", rope_size);
  rope.is_interleaved = llama_style::read_required_flag(config, "rope_interleave");
  Architecture model = llama_style::without_layers(config);
  for (int64_t layer = 0; layer < read_layer_count(config, "num_hidden_layers"); ++layer) {
    LatentAttentionSpec attention = deepseek_attention(config, layer);
    attention.rope = model.add_rope(rope);
    const MlpSpec mlp = llama_style::mlp(config, layer, "hidden_act");
    const auto norm = [&](const char* name) {
      return llama_style::rms_norm(config, llama_style::layer_prefix(layer) + name, model.hidden);
    };
    const BlockSpec mixer = {norm("input_layernorm"), attention};
    model.layers.push_back({{mixer, {norm("post_attention_layernorm"), mlp}}});
  }
  llama_style::add_grouped_experts(config, model);
  llama_style::carry_prediction_layers(config, model);
  return model;
}

}  // namespace

Family deepseek_v3() {
  return {
      "deepseek_v3", "DeepseekV3ForCausalLM", "DeepseekV3ForSequenceClassification",
      describe_deepseek_v3,
      llama_style::config_keys(llama_style::grouped_experts_keys(
          {"attention_bias", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim",
           "qk_head_dim", "v_head_dim", "rope_interleave", "scoring_func", "topk_method",
           "moe_layer_freq", "num_mtp_layers", "num_nextn_predict_layers", "auto_map"}))};
}

}  // namespace rollmesh::schema::families
