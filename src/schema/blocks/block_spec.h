#pragma once

#include <variant>

#include "schema/blocks/attention_spec.h"
#include "schema/blocks/delta_net_spec.h"
#include "schema/blocks/experts_spec.h"
#include "schema/blocks/latent_attention_spec.h"
#include "schema/blocks/mlp_spec.h"
#include "schema/blocks/transformers_spec.h"

namespace rollmesh::schema {

// Every kind of block. Each has `linears()`, `params(site)` for its other weights, `state()` and
// `footprint(tp)`, and a class in model/blocks that computes it.
using BlockKind = std::variant<AttentionSpec, LatentAttentionSpec, DeltaNetSpec, MlpSpec,
                               ExpertsSpec, TransformersBlockSpec>;

// One residual step of a layer: x + output_scale * output_norm(block(input_norm(x))).
struct BlockSpec {
  std::optional<NormSpec> input_norm = {};
  BlockKind kind;
  std::optional<NormSpec> output_norm = {};
  double output_scale = 1;
  // The name of a buffer with one value, which multiplies the whole residual stream after the step.
  std::optional<std::string> residual_scale = {};

  [[nodiscard]] std::vector<LinearSpec> linears() const;
  [[nodiscard]] std::optional<StateSpec> state() const;
  // The earlier layer whose first block's state this block reads, if it has none of its own.
  [[nodiscard]] std::optional<int64_t> state_source() const;
  // The footprint of `kind`, extended by the norms around it. The activations are those of `kind`,
  // then the incoming residual stream, and then the input of `output_norm` if there is one.
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const;
};

// A decoder layer, which is the unit of pipeline stages, of recomputation and of weight sharding.
// The layers of a model may differ in their kinds of block and in their sizes.
struct LayerSpec {
  std::vector<BlockSpec> blocks;

  // Lists the layer's weights. `index` is the layer's number in the model.
  [[nodiscard]] std::vector<ParamSpec> params(int64_t index) const;
  // The number of weights that the whole layer multiplies one token by.
  [[nodiscard]] int64_t matmul_weights() const;
};

}  // namespace rollmesh::schema
