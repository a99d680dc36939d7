#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "schema/blocks/block_spec.h"
#include "schema/model/hf_config.h"
#include "schema/model/per_layer_input_spec.h"
#include "schema/model/rope.h"

namespace rollmesh::schema {

// A prefix of the model's own tensor names, and what some checkpoints have in its place.
struct Renaming {
  std::string own;
  std::string stored;
};

// How a language model reads the features that its vision tower gives for an image.
struct ImageSpec {
  int64_t extra_layers = 0;       // the first layers after which further features are added
  bool is_bidirectional = false;  // whether an image's tokens all attend to each other
  // For multimodal RoPE, the axis by whose position each pair is rotated. See `read_rope_axes`.
  std::vector<int64_t> rope_axes = {};
};

// What a decoder-only language model computes, and what its checkpoints call each weight. A family
// builds one from a config.json.
struct Architecture {
  int64_t hidden = 0;
  int64_t max_positions = 0;

  std::string embedding;  // the module's name
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the weights' type, as transformers does for Gemma
  std::optional<std::string> position_embedding = {};  // for learned positions
  std::optional<PerLayerInputSpec> per_layer_inputs = {};
  std::vector<LayerSpec> layers = {};
  NormSpec final_norm;
  std::string lm_head = "lm_head";
  std::string score = "score";  // the head of the family's sequence classifier
  // The output of `lm_head` is multiplied by `logit_scale`. Unless `logit_cap` is 0, each logit x
  // then becomes cap * tanh(x / cap).
  double logit_scale = 1;
  double logit_cap = 0;

  std::vector<RopeSpec> ropes = {};  // the distinct rotary embeddings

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
  std::optional<ImageSpec> images = {};  // unset if the model is computed only on text

  // `describe_model` fills in the remaining fields, so a family need not set them.
  HfConfig config = {};
  int64_t vocabulary = 0;
  bool ties_embedding = false;
  // Set only by `describe_transformers_model`. Such a model has no `final_norm` in the engine.
  std::optional<TransformersSpec> transformers = {};

  // Adds a rotary embedding unless the model has it already, and returns its index for
  // `AttentionSpec::rope`.
  std::size_t add_rope(RopeSpec rope) {
    const auto index = static_cast<std::size_t>(std::ranges::find(ropes, rope) - ropes.begin());
    if (index == ropes.size()) ropes.push_back(std::move(rope));
    return index;
  }
};

}  // namespace rollmesh::schema
