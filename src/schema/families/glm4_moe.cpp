#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_glm4_moe(const HfConfig& config) {
  const RopeSpec rope =
      read_partial_rope(config, "rope_parameters", llama_style::attention(config, 0).head_size);
  Architecture model =
      llama_style::describe(config, rope, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
        attention.qkv.has_bias = config.flag_or("attention_bias", false);
        if (config.flag_or("use_qk_norm", false))
          llama_style::add_head_norms(config, layer, attention);
      });
  llama_style::add_grouped_experts(config, model);
  llama_style::carry_prediction_layers(config, model);
  return model;
}

}  // namespace

// GLM-4.5 and its successors.
Family glm4_moe() {
  return {"glm4_moe", "Glm4MoeForCausalLM", "", describe_glm4_moe,
          llama_style::config_keys(llama_style::grouped_experts_keys(
              {"attention_bias", "use_qk_norm", "num_mtp_layers", "num_nextn_predict_layers"}))};
}

}  // namespace rollmesh::schema::families
