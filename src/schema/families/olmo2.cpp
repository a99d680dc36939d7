#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_olmo2(const HfConfig& config) {
  Architecture model = llama_style::without_layers(config);
  for (int64_t layer = 0; layer < read_layer_count(config, "num_hidden_layers"); ++layer) {
    AttentionSpec attention = llama_style::attention(config, layer);
    attention.rope = model.add_rope(read_rope(config, "rope_parameters", attention.head_size));
    model.layers.push_back(llama_style::post_norm_layer(config, layer, attention));
  }
  return model;
}

}  // namespace

Family olmo2() {
  return {"olmo2", "Olmo2ForCausalLM", "Olmo2ForSequenceClassification", describe_olmo2,
          llama_style::config_keys({"hidden_act", "attention_bias"})};
}

}  // namespace rollmesh::schema::families
