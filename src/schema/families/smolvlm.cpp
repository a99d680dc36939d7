#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_smolvlm(const HfConfig& config) {
  Architecture model =
      describe_text_model(config, "model.text_model.", {"model.vision_model.", "model.connector."});
  model.images.emplace();
  return model;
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
