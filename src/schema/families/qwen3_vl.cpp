#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_vl(const HfConfig& config) {
  Architecture model = describe_text_model(config, "model.language_model.", {"model.visual."});
  if (model.ropes.size() != 1) config.refuse("text_config.model_type", "qwen3_vl_text");
  ImageSpec& images = model.images.emplace();
  images.extra_layers = std::ssize(config.numbers("vision_config.deepstack_visual_indexes"));
  images.rope_axes =
      read_rope_axes(config, "text_config.rope_parameters", model.ropes.front(), {24, 20, 20});
  return model;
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
