#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5_moe(const HfConfig& config) {
  Architecture model = describe_text_model(config, "model.language_model.", {"model.visual."});
  if (!model.ropes.empty()) {
    model.images.emplace().rope_axes =
        read_rope_axes(config, "text_config.rope_parameters", model.ropes.front(), {11, 11, 10});
  }
  return model;
}

}  // namespace

Family qwen3_5_moe() {
  return {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "", describe_qwen3_5_moe,
          qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
