#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_mistral(const HfConfig& config) {
  config.require_absent("layer_types", "Mistral with one kind of layer");
  return llama_style::describe(config, [&](int64_t, AttentionSpec& attention, MlpSpec&) {
    attention.window = config.size_or("sliding_window", 0);
  });
}

}  // namespace

Family mistral() {
  return {"mistral", "MistralForCausalLM", "MistralForSequenceClassification", describe_mistral,
          llama_style::config_keys({"hidden_act", "sliding_window"})};
}

}  // namespace rollmesh::schema::families
