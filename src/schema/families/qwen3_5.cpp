#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5(const HfConfig& config) {
  return describe_text_model(config, "model.language_model.", {"model.visual."});
}

}  // namespace

Family qwen3_5() {
  return {"qwen3_5", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification",
          describe_qwen3_5, qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
