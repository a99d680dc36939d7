#pragma once

#include <optional>
#include <string>
#include <vector>

#include "schema/blocks/block_spec.h"
#include "schema/model/hf_config.h"

namespace rollmesh::schema {

// A prefix of the model's own tensor names, and what some checkpoints have in its place.
struct Renaming {
  std::string own;
  std::string stored;
};

// What a decoder-only language model computes, and what its checkpoints call each weight. A family
// builds one from a config.json.
struct Architecture {
  int64_t hidden = 0;
  int64_t max_positions = 0;

  std::string embedding;       // the module's name
  double embedding_scale = 1;  // rounded to the weights' type, as transformers does
  std::optional<std::string> position_embedding = {};  // for learned positions
  std::vector<LayerSpec> layers = {};
  NormSpec final_norm;
  std::string lm_head = "lm_head";
  std::string score = "score";  // the head of the family's sequence classifier

  // The RoPE inverse frequencies (`inv_freq`) of each distinct rotary embedding: radians per
  // position, for each pair of a head's values.
  std::vector<std::vector<float>> ropes = {};

  // The prefix of every module but the heads. Some checkpoints leave it out.
  std::string base_model_prefix;
  // The name suffixes of a checkpoint's tensors that are not weights, such as
  // "rotary_emb.inv_freq".
  std::vector<std::string> ignored_tensors = {};
  // The name prefixes of tensors that the model does not compute with, but that a saved model must
  // still have, such as those of a vision tower or of multi-token prediction.
  std::vector<std::string> carried_tensors = {};
  std::vector<Renaming> renamings = {};
  // If the language model is a part of a multimodal model, the prefix that takes the place of
  // `base_model_prefix` in transformers' class. See `describe_text_model`.
  std::string text_model_prefix = {};

  // `describe_model` fills in the remaining fields, so a family need not set them.
  HfConfig config = {};
  int64_t vocabulary = 0;
  bool ties_embedding = false;

  // Adds a rotary embedding, and returns its index for `AttentionSpec::rope`.
  std::size_t add_rope(std::vector<float> frequencies) {
    ropes.push_back(std::move(frequencies));
    return ropes.size() - 1;
  }
};

}  // namespace rollmesh::schema
