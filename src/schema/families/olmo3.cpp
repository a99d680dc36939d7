#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_olmo3(const HfConfig& config) {
  Architecture model = llama_style::without_layers(config);
  const std::vector<int64_t> windows = read_windows(config);
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    AttentionSpec attention = llama_style::attention(config, layer);
    attention.window = windows[layer];
    attention.rope = model.add_rope(llama_style::layer_rope(config, layer, attention.head_size));
    model.layers.push_back(llama_style::post_norm_layer(config, layer, attention));
  }
  return model;
}

}  // namespace

Family olmo3() {
  return {
      "olmo3", "Olmo3ForCausalLM", "Olmo3ForSequenceClassification", describe_olmo3,
      llama_style::config_keys({"hidden_act", "attention_bias", "layer_types", "sliding_window"})};
}

}  // namespace rollmesh::schema::families
