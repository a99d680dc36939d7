#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_vl(const HfConfig& config) {
  return describe_text_model(config, "model.language_model.", {"model.visual."});
}

}  // namespace

Family qwen3_vl() {
  return {"qwen3_vl",
          "Qwen3VLForConditionalGeneration",
          "",
          describe_qwen3_vl,
          {"text_config", "vision_config", "image_token_id", "video_token_id",
           "vision_start_token_id", "vision_end_token_id"}};
}

}  // namespace rollmesh::schema::families
