#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_gemma4_multimodal(const HfConfig& config) {
  return describe_text_model(
      config, "model.language_model.",
      {"model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."});
}

}  // namespace

// The checkpoints of Gemma 4, which have a vision tower and may have an audio tower.
Family gemma4_multimodal() {
  return {
      "gemma4",
      "Gemma4ForConditionalGeneration",
      /*classifier_class=*/"",
      describe_gemma4_multimodal,
      {"text_config", "vision_config", "audio_config", "boi_token_id", "eoi_token_id",
       "image_token_id", "video_token_id", "boa_token_id", "eoa_token_index", "audio_token_id"}};
}

}  // namespace rollmesh::schema::families
