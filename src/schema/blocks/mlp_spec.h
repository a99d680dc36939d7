#pragma once

#include <optional>

#include "schema/blocks/footprint.h"

namespace rollmesh::schema {

enum class ActivationFunction { silu, gelu_tanh };

// A feed-forward block: down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it is not
// gated.
struct MlpSpec {
  // The positions of the block's activations in its footprint.
  enum Activation : std::uint8_t { expanded };  // the input of the activation function

  int64_t hidden = 0;
  int64_t intermediate = 0;
  StoredLinear up;  // the up projection, fused after the gate projection if there is one
  StoredLinear down;
  ActivationFunction activation = ActivationFunction::silu;
  bool is_gated = true;
  // Whether the layer's own input (see `PerLayerInputSpec`) takes the place of up(x), so that `up`
  // is only the gate projection.
  bool gates_per_layer_input = false;

  [[nodiscard]] LinearSpec up_linear() const {
    return LinearSpec::column_parallel(
        up, hidden,
        std::vector(is_gated && !gates_per_layer_input ? 2 : 1, SplitDim::features(intermediate)));
  }
  [[nodiscard]] LinearSpec down_linear() const {
    return LinearSpec::row_parallel(down, SplitDim::features(intermediate), hidden);
  }

  [[nodiscard]] std::vector<LinearSpec> linears() const { return {up_linear(), down_linear()}; }
  [[nodiscard]] static std::vector<ParamSpec> params(ParamSite /*site*/) { return {}; }
  [[nodiscard]] static std::optional<StateSpec> state() { return std::nullopt; }
  // Only the activation function's input is saved. The backward pass recomputes its output, which
  // is cheap.
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const {
    const int64_t width = up_linear().shape(tp).outputs * (gates_per_layer_input ? 2 : 1);
    return {.activations = {{width}}, .pointwise_width = width, .temporary_width = width};
  }
};

}  // namespace rollmesh::schema
