#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5_text(const HfConfig& config) {
  return qwen_hybrid::describe(config, qwen_hybrid::Projections::separate, [&](int64_t layer) {
    return llama_style::mlp(config, layer, "hidden_act");
  });
}

}  // namespace

// The language model of Qwen3.5.
Family qwen3_5_text() {
  return {"qwen3_5_text", "Qwen3_5ForCausalLM", "Qwen3_5TextForSequenceClassification",
          describe_qwen3_5_text, qwen_hybrid::config_keys({})};
}

}  // namespace rollmesh::schema::families
