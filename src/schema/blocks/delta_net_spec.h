#pragma once

#include <optional>

#include "schema/blocks/footprint.h"

namespace rollmesh::schema {

// A gated delta net, which is a recurrent mixer. Its queries, keys and values go through a short
// causal convolution, and the queries and keys are scaled to unit length. `Kernels::delta_rule`
// mixes them. Each head of the result is normed, multiplied by SiLU of a gate z, and projected.
//
// Each key head serves a group of value heads, and tensor parallelism divides the key heads.
struct DeltaNetSpec {
  // The positions of the block's activations in its footprint.
  enum Activation : std::uint8_t {
    projected,    // the queries, keys, values and z, before the convolution
    gate_logits,  // of beta and of the decay
    mixed,        // the delta rule's output
  };

  int64_t hidden = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t taps = 0;  // the convolution's kernel size
  // The outputs of `projection` are queries, keys, values and z, and those of `gates` are the
  // logits of beta and of the decay. Each of those is a section, unless the block `is_grouped`:
  // each layer is then one module, whose outputs are all those of one key head, then those of the
  // next.
  StoredLinear projection;
  StoredLinear gates;
  bool is_grouped = false;
  std::string convolution;  // a module whose channels are all queries, all keys and all values
  std::string log_rate;     // the names of the two tensors of `kernels::DecayParams`
  std::string decay_bias;
  NormSpec norm;
  StoredLinear output;

  [[nodiscard]] int64_t group() const { return value_heads / key_heads; }
  // A dimension that has `width` values for each key head.
  [[nodiscard]] SplitDim by_key_head(int64_t width) const {
    return SplitDim::query_heads(key_heads, key_heads, width);
  }
  // One key head's widths of each kind of output.
  [[nodiscard]] std::vector<int64_t> projection_widths() const {
    return {key_size, key_size, group() * value_size, group() * value_size};
  }
  [[nodiscard]] std::vector<int64_t> gate_widths() const { return {group(), group()}; }
  // The parts of one key head's state: the convolution's history of its queries, of its keys and
  // of its values, and then the delta rule's matrices.
  [[nodiscard]] std::vector<int64_t> state_widths() const;

  [[nodiscard]] LinearSpec projection_linear() const;
  [[nodiscard]] LinearSpec gates_linear() const;
  [[nodiscard]] LinearSpec output_linear() const {
    return LinearSpec::row_parallel(output, by_key_head(group() * value_size), hidden);
  }

  [[nodiscard]] std::vector<LinearSpec> linears() const {
    return {projection_linear(), gates_linear(), output_linear()};
  }
  [[nodiscard]] std::vector<ParamSpec> params(ParamSite site) const;
  [[nodiscard]] std::optional<StateSpec> state() const;
  [[nodiscard]] BlockFootprint footprint(Coordinate tp) const;
};

}  // namespace rollmesh::schema
