#include "schema/model/family.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_gemma3_multimodal(const HfConfig& config) {
  Architecture model = describe_text_model(config, "model.language_model.",
                                           {"model.vision_tower.", "model.multi_modal_projector.",
                                            "vision_tower.", "multi_modal_projector."});
  model.logit_cap = 0;  // this class of transformers ignores the text model's cap
  // The released checkpoints have the names of an earlier version of transformers' class.
  model.renamings = {{"model.", "language_model.model."}, {"lm_head.", "language_model.lm_head."}};
  model.images = ImageSpec{.is_bidirectional = true};
  return model;
}

}  // namespace

// The checkpoints of Gemma 3 that have a vision tower.
Family gemma3_multimodal() {
  return {
      "gemma3",
      "Gemma3ForConditionalGeneration",
      "Gemma3ForSequenceClassification",
      describe_gemma3_multimodal,
      {"text_config", "vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index",
       "image_token_index", "boi_token_id", "eoi_token_id", "image_token_id"}};
}

}  // namespace rollmesh::schema::families
