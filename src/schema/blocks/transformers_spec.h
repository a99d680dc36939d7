#pragma once

#include <optional>

#include "schema/blocks/footprint.h"

namespace rollmesh::schema {

// A part of a layer that transformers computes. The engine knows only its weights and its sizes.
//
// Such a layer's first block has all of its weights. Each further block is one piece of its state,
// such as the keys and values of one call of the attention function.
struct TransformersBlockSpec {
  std::vector<LinearSpec> adapted = {};  // the linear layers that LoRA adapts, without their biases
  std::vector<ParamSpec> others = {};
  std::optional<StateSpec> kept = {};
  BlockFootprint measured = {};
  int64_t hidden = 0;  // it stays 0, because `measured` already counts the layer's input

  [[nodiscard]] std::vector<LinearSpec> linears() const { return adapted; }
  [[nodiscard]] std::vector<ParamSpec> params(ParamSite /*site*/) const { return others; }
  [[nodiscard]] std::optional<StateSpec> state() const { return kept; }
  [[nodiscard]] BlockFootprint footprint(Coordinate /*tp*/) const { return measured; }
};

// What the engine knows of a model that transformers computes, besides its layers.
struct TransformersSpec {
  std::string description;  // see `describe_transformers_model`
  std::string causal_lm_class;
  std::string classifier_class;
  std::vector<ParamSpec> params;  // those outside the layers, with the language-model head's
  // Whether the model generates with a cache object of its own, and not with paged attention. The
  // blocks' states then only tell the planner its size, and training shares no prompt.
  bool has_own_cache = false;
};

}  // namespace rollmesh::schema
