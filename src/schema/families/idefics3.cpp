#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_idefics3(const HfConfig& config) {
  Architecture model =
      describe_text_model(config, "model.text_model.", {"model.vision_model.", "model.connector."});
  model.images.emplace();
  return model;
}

}  // namespace

// Idefics3 and the first SmolVLM models.
Family idefics3() {
  return {"idefics3",
          "Idefics3ForConditionalGeneration",
          "",
          describe_idefics3,
          {"text_config", "vision_config", "image_token_id", "scale_factor"}};
}

}  // namespace rollmesh::schema::families
