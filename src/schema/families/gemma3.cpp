#include <cmath>

#include "schema/model/llama_style.h"
#include "schema/model/rope.h"

namespace rollmesh::schema::families {
namespace {

// Gemma stores each norm's gain as its difference from 1.
NormSpec gemma_norm(const HfConfig& config, std::string module, int64_t width) {
  NormSpec norm = llama_style::rms_norm(config, std::move(module), width);
  norm.weight_offset = 1;
  return norm;
}

Architecture describe_gemma3(const HfConfig& config) {
  config.require_absent("final_logit_softcapping", "logits without a cap");
  config.require_absent("attn_logit_softcapping", "attention scores without a cap");
  config.require_flag("use_bidirectional_attention", false);

  Architecture model = llama_style::without_layers(config);
  model.embedding_scale = std::sqrt(real(model.hidden));
  model.final_norm = gemma_norm(config, "model.norm", model.hidden);

  // Layers with a sliding window and layers with full attention have different rotary embeddings.
  std::map<std::string, std::size_t> ropes;
  const std::vector<int64_t> windows = read_windows(config);
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    const std::string prefix = llama_style::layer_prefix(layer);
    AttentionSpec attention = llama_style::attention(config, layer);
    attention.window = windows[layer];
    attention.scale = 1 / std::sqrt(real(config.size("query_pre_attn_scalar")));
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    attention.query_norm = gemma_norm(config, prefix + "self_attn.q_norm", attention.head_size);
    attention.key_norm = gemma_norm(config, prefix + "self_attn.k_norm", attention.head_size);
    const std::string section = "rope_parameters." + config.texts("layer_types")[layer];
    if (!ropes.contains(section))
      ropes[section] = model.add_rope(rope_frequencies(config, section, attention.head_size));
    attention.rope = ropes[section];

    const MlpSpec mlp = llama_style::mlp(config, layer, "hidden_activation");
    const auto norm = [&](const char* name) {
      return gemma_norm(config, prefix + name, model.hidden);
    };
    model.layers.push_back(
        {{{norm("input_layernorm"), attention, norm("post_attention_layernorm")},
          {norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")}}});
  }
  return model;
}

}  // namespace

// The text-only checkpoints of Gemma 3.
Family gemma3() {
  return {"gemma3_text", "Gemma3ForCausalLM", "Gemma3TextForSequenceClassification",
          describe_gemma3,
          llama_style::config_keys({"hidden_activation", "attention_bias", "query_pre_attn_scalar",
                                    "layer_types", "sliding_window", "sliding_window_pattern",
                                    "rope_local_base_freq", "final_logit_softcapping",
                                    "attn_logit_softcapping", "use_bidirectional_attention"})};
}

}  // namespace rollmesh::schema::families
