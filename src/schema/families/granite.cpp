#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_granite(const HfConfig& config) {
  Architecture model =
      llama_style::describe(config, [&](int64_t, AttentionSpec& attention, MlpSpec& mlp) {
        attention.qkv.has_bias = attention.output.has_bias =
            config.flag_or("attention_bias", false);
        mlp.up.has_bias = mlp.down.has_bias = config.flag_or("mlp_bias", false);
      });
  llama_style::apply_multipliers(config, model);
  return model;
}

}  // namespace

Family granite() {
  return {"granite", "GraniteForCausalLM", /*classifier_class=*/"", describe_granite,
          llama_style::config_keys(
              llama_style::multiplier_keys({"hidden_act", "attention_bias", "mlp_bias"}))};
}

}  // namespace rollmesh::schema::families
