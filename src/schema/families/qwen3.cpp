#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3(const HfConfig& config) {
  const std::vector<int64_t> windows = read_windows(config);
  return llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
    attention.window = windows[layer];
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    llama_style::add_head_norms(config, layer, attention);
  });
}

}  // namespace

Family qwen3() {
  return {"qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification", describe_qwen3,
          llama_style::config_keys({"hidden_act", "attention_bias", "layer_types", "sliding_window",
                                    "use_sliding_window", "max_window_layers"})};
}

}  // namespace rollmesh::schema::families
