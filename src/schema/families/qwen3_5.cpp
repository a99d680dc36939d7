#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5(const HfConfig& config) {
  Architecture model = describe_text_model(config, "model.language_model.", {"model.visual."});
  if (!model.ropes.empty()) {
    model.images.emplace().rope_axes =
        read_rope_axes(config, "text_config.rope_parameters", model.ropes.front(), {11, 11, 10});
  }
  return model;
}

}  // namespace

Family qwen3_5() {
  return {"qwen3_5", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification",
          describe_qwen3_5, qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
