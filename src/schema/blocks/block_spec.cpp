#include "schema/blocks/block_spec.h"

#include <algorithm>

namespace rollmesh::schema {

std::vector<LinearSpec> BlockSpec::linears() const {
  return std::visit([](const auto& spec) { return spec.linears(); }, kind);
}

std::optional<StateSpec> BlockSpec::state() const {
  return std::visit([](const auto& spec) { return spec.state(); }, kind);
}

std::optional<int64_t> BlockSpec::state_source() const {
  const auto* attention = std::get_if<AttentionSpec>(&kind);
  return attention != nullptr ? attention->kv_source : std::nullopt;
}

BlockFootprint BlockSpec::footprint(Coordinate tp) const {
  BlockFootprint result = std::visit([&](const auto& spec) { return spec.footprint(tp); }, kind);
  // A norm is cheaper to repeat than its output is to keep, so only its input is saved.
  const int64_t hidden = std::visit([](const auto& spec) { return spec.hidden; }, kind);
  result.activations.push_back({.width = hidden, .is_float32 = true});
  if (output_norm) result.activations.push_back({.width = output_norm->width, .is_float32 = true});
  for (const LinearSpec& linear : linears()) result.matmuls.push_back(linear.shape(tp));
  if (const std::optional<StateSpec> kept = state()) {
    (kept->is_per_sequence ? result.sequence_state_width : result.state_width) =
        kept->tensors * kept->heads.values(tp).size;
  }
  return result;
}

std::vector<ParamSpec> LayerSpec::params(int64_t index) const {
  std::vector<ParamSpec> all;
  const auto add = [&](const auto& module) {
    std::ranges::move(module.params({ParamSite::Part::layer, index}), std::back_inserter(all));
  };
  for (const BlockSpec& block : blocks) {
    if (block.input_norm) add(*block.input_norm);
    std::ranges::for_each(block.linears(), add);
  }
  for (const BlockSpec& block : blocks) {
    std::visit(add, block.kind);
    if (block.output_norm) add(*block.output_norm);
    if (block.residual_scale) {
      all.push_back(vector_param(*block.residual_scale, 1, {ParamSite::Part::layer, index}));
      all.back().is_buffer = true;
    }
  }
  return all;
}

int64_t LayerSpec::matmul_weights() const {
  int64_t total = 0;
  for (const BlockSpec& block : blocks) total += block.footprint({}).active_weights();
  return total;
}

}  // namespace rollmesh::schema
