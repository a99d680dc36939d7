#include <cmath>

#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

// Gemma stores each norm's gain as its difference from 1.
NormSpec gemma_norm(const HfConfig& config, std::string module, int64_t width) {
  NormSpec norm = llama_style::rms_norm(config, std::move(module), width);
  norm.weight_offset = 1;
  return norm;
}

Architecture describe_gemma3(const HfConfig& config) {
  config.require_absent("attn_logit_softcapping", "attention scores without a cap");
  config.require_flag("use_bidirectional_attention", false);

  Architecture model = llama_style::without_layers(config);
  model.embedding_scale = std::sqrt(real(model.hidden));
  model.rounds_embedding_scale = true;
  model.logit_cap = read_logit_cap(config);
  model.final_norm = gemma_norm(config, "model.norm", model.hidden);

  const std::vector<int64_t> windows = read_windows(config);
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    const std::string prefix = llama_style::layer_prefix(layer);
    AttentionSpec attention = llama_style::attention(config, layer);
    attention.window = windows[layer];
    attention.scale = 1 / std::sqrt(real(config.size("query_pre_attn_scalar")));
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    attention.query_norm = gemma_norm(config, prefix + "self_attn.q_norm", attention.head_size);
    attention.key_norm = gemma_norm(config, prefix + "self_attn.k_norm", attention.head_size);
    attention.rope = model.add_rope(llama_style::layer_rope(config, layer, attention.head_size));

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
