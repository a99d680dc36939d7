#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5_moe(const HfConfig& config) {
  return describe_text_model(config, "model.language_model.", {"model.visual."});
}

}  // namespace

Family qwen3_5_moe() {
  return {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "", describe_qwen3_5_moe,
          qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
