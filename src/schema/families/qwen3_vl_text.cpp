#include "schema/model/llama_style.h"

namespace rollmesh::schema::families {
namespace {

// A token of text has the same position on all three axes of the rotary embedding, which is then an
// ordinary one.
Architecture describe_qwen3_vl_text(const HfConfig& config) {
  return llama_style::describe(config, [&](int64_t layer, AttentionSpec& attention, MlpSpec&) {
    attention.qkv.has_bias = attention.output.has_bias = config.flag_or("attention_bias", false);
    llama_style::add_head_norms(config, layer, attention);
  });
}

}  // namespace

// The language model of Qwen3-VL. transformers has no class that gives it a head of its own.
Family qwen3_vl_text() {
  return {"qwen3_vl_text", "", "", describe_qwen3_vl_text,
          llama_style::config_keys({"hidden_act", "attention_bias"})};
}

}  // namespace rollmesh::schema::families
