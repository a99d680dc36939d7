#include "schema/blocks/experts_spec.h"

#include <algorithm>

namespace rollmesh::schema {
namespace {

// The weights of a linear layer that each of `experts` experts has.
std::vector<ParamSpec> stack_experts(const LinearSpec& linear, int64_t experts,
                                     const std::vector<std::string>& original_names,
                                     ParamSite site) {
  std::vector<ParamSpec> params = linear.params(site);
  for (ParamSpec& param : params) {
    param.experts = experts;
    param.shape.front() *= experts;
    param.parts.front().rows.size *= experts;
  }
  params.front().original_names = original_names;
  return params;
}

}  // namespace

std::vector<ParamSpec> RouterSpec::params(int64_t hidden, int64_t experts, ParamSite site) const {
  ParamSpec weight = vector_param(module, experts, site);
  weight.kind = ParamKind::weight;
  weight.shape = {experts, hidden};
  weight.keeps_float32 = keeps_float32;
  if (!original_module.empty()) weight.original_names = {original_module + ".weight"};
  std::vector<ParamSpec> all = {weight};
  if (has_bias) all.emplace_back(vector_param(module, experts, site)).kind = ParamKind::bias;
  if (selection_bias)
    all.emplace_back(vector_param(*selection_bias, experts, site)).is_buffer = true;
  if (expert_scales) all.push_back(vector_param(*expert_scales, experts, site));
  if (norm_gain) all.push_back(vector_param(*norm_gain, hidden, site));
  return all;
}

std::optional<RouterSpec> SharedExpertSpec::gate_router() const {
  if (!gate) return std::nullopt;
  return RouterSpec{.module = *gate, .is_sigmoid = true, .renormalizes = false};
}

LinearSpec ExpertsSpec::up_linear() const {
  return LinearSpec::column_parallel(
      {{module + ".gate_up_proj"}, has_bias, transposed}, hidden,
      clamped ? std::vector(1, SplitDim::features(intermediate, 2)) : std::vector(2, features()));
}

LinearSpec ExpertsSpec::down_linear() const {
  return LinearSpec::row_parallel({{module + ".down_proj"}, has_bias, transposed}, features(),
                                  hidden);
}

std::vector<ParamSpec> ExpertsSpec::params(ParamSite site) const {
  std::vector<ParamSpec> all = router.params(hidden, experts, site);
  const auto add = [&](std::vector<ParamSpec> more) {
    std::ranges::move(more, std::back_inserter(all));
  };
  const auto add_norms = [&](const auto& branch) {
    if (branch.input_norm) add(branch.input_norm->params(site));
    if (branch.output_norm) add(branch.output_norm->params(site));
  };
  add(stack_experts(up_linear(), experts, original_up, site));
  add(stack_experts(down_linear(), experts, original_down, site));
  add_norms(*this);
  if (shared) {
    add_norms(*shared);
    if (const std::optional<RouterSpec> gate = shared->gate_router())
      add(gate->params(hidden, 1, site));
  }
  return all;
}

BlockFootprint ExpertsSpec::footprint(Coordinate tp) const {
  const MatmulShape up = up_linear().shape(tp);
  BlockFootprint result = {
      .activations = {{.width = experts, .is_float32 = true},
                      {.width = top_k * up.outputs, .is_routed = true}},
      .pointwise_width = top_k * (up.outputs + hidden),
      // Each of a token's experts has an output of its own until they are combined.
      .temporary_width = top_k * std::max(5 * up.outputs / 4, hidden),
      .matmuls = {{.inputs = hidden, .outputs = experts, .modules = 0}},
      .experts = experts,
      .active_experts = top_k,
      .expert_matmuls = {up, down_linear().shape(tp)}};
  if (output_norm) result.activations.push_back({.width = hidden, .is_float32 = true});
  if (!shared) return result;
  const BlockFootprint mlp = shared->mlp.footprint(tp);
  result.activations.push_back(mlp.activations.front());
  if (shared->gate) result.activations.push_back({.width = 1, .is_float32 = true});
  if (shared->output_norm) result.activations.push_back({.width = hidden, .is_float32 = true});
  result.pointwise_width += mlp.pointwise_width;
  result.temporary_width = std::max(result.temporary_width, mlp.temporary_width);
  return result;
}

}  // namespace rollmesh::schema
