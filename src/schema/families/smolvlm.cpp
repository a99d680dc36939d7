#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_smolvlm(const HfConfig& config) {
  return describe_text_model(config, "model.text_model.",
                             {"model.vision_model.", "model.connector."});
}

}  // namespace

// SmolVLM2.
Family smolvlm() {
  return {"smolvlm",
          "SmolVLMForConditionalGeneration",
          "",
          describe_smolvlm,
          {"text_config", "vision_config", "image_token_id", "scale_factor"}};
}

}  // namespace rollmesh::schema::families
