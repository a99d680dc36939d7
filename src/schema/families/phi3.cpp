#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_phi3(const HfConfig& config) {
  const RopeSpec rope =
      read_partial_rope(config, "rope_parameters", llama_style::attention(config, 0).head_size);
  return llama_style::describe(
      config, rope, [&](int64_t layer, AttentionSpec& attention, MlpSpec& mlp) {
        // The checkpoints store these projections fused, so each has a single LoRA adapter.
        attention.qkv.modules = {llama_style::layer_prefix(layer) + "self_attn.qkv_proj"};
        mlp.up.modules = {llama_style::layer_prefix(layer) + "mlp.gate_up_proj"};
        attention.window = config.size_or("sliding_window", 0);
      });
}

}  // namespace

// Phi-3, Phi-3.5 and Phi-4. Their `auto_map` names code that transformers has since taken in.
Family phi3() {
  return {"phi3", "Phi3ForCausalLM", "Phi3ForSequenceClassification", describe_phi3,
          llama_style::config_keys({"hidden_act", "sliding_window", "auto_map"})};
}

}  // namespace rollmesh::schema::families
